package kubectl

import (
	"context"
	"encoding/json"
	"io"
	"net/http"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/klog/v2"
	"k8s.io/streaming/pkg/httpstream"
)

// cluster is the API server, as the user's credentials see it. It knows only the core
// group: the clientset of every group is slow to build, and large.
type cluster struct {
	config *rest.Config
	client *rest.RESTClient
	params runtime.ParameterCodec
}

func newCluster(config *rest.Config) (*cluster, error) {
	scheme := runtime.NewScheme()
	if err := corev1.AddToScheme(scheme); err != nil {
		return nil, err
	}
	config = rest.CopyConfig(config)
	config.APIPath, config.GroupVersion = "/api", &corev1.SchemeGroupVersion
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	// These are kubectl's limits.
	config.QPS, config.Burst = 50, 300
	client, err := rest.RESTClientFor(config)
	return &cluster{config, client, runtime.NewParameterCodec(scheme)}, err
}

func (c *cluster) pod(ctx context.Context, namespace, name string) (*corev1.Pod, error) {
	var pod corev1.Pod
	err := c.client.Get().Namespace(namespace).Resource("pods").Name(name).Do(ctx).Into(&pod)
	return &pod, err
}

// eachPod lists a page at a time. An empty namespace is all of them.
func (c *cluster) eachPod(ctx context.Context, namespace, selector string, visit func(*corev1.Pod)) error {
	options := metav1.ListOptions{LabelSelector: selector, Limit: 500}
	for {
		var page corev1.PodList
		err := c.client.Get().Namespace(namespace).Resource("pods").VersionedParams(&options, c.params).Do(ctx).Into(&page)
		if err != nil {
			return err
		}
		for i := range page.Items {
			visit(&page.Items[i])
		}
		options.Continue = page.Continue
		if options.Continue == "" {
			return nil
		}
	}
}

// listOf lists objects of any group, all at once. An empty namespace is all of them.
func listOf[T any](ctx context.Context, c *cluster, groupPath, namespace, resource string) ([]T, error) {
	answer, err := c.client.Get().AbsPath(groupPath).NamespaceIfScoped(namespace, namespace != "").Resource(resource).DoRaw(ctx)
	if err != nil {
		return nil, err
	}
	var list struct{ Items []T }
	err = json.Unmarshal(answer, &list)
	return list.Items, err
}

// mayExec asks whether the user may run commands in a namespace's pods.
func (c *cluster) mayExec(ctx context.Context, namespace string) (bool, error) {
	review := authorizationv1.SelfSubjectAccessReview{
		TypeMeta: metav1.TypeMeta{APIVersion: authorizationv1.SchemeGroupVersion.String(), Kind: "SelfSubjectAccessReview"},
		Spec: authorizationv1.SelfSubjectAccessReviewSpec{
			ResourceAttributes: &authorizationv1.ResourceAttributes{Namespace: namespace, Verb: "create", Resource: "pods", Subresource: "exec"}},
	}
	question, err := json.Marshal(review)
	if err != nil {
		return false, err
	}
	answer, err := c.client.Post().AbsPath("/apis", review.APIVersion, "selfsubjectaccessreviews").
		SetHeader("Content-Type", "application/json").Body(question).DoRaw(ctx)
	if err != nil {
		return false, err
	}
	err = json.Unmarshal(answer, &review)
	return review.Status.Allowed, err
}

// container is where a command can be run.
type container struct{ namespace, pod, name string }

// exec is kubectl exec: over WebSocket, or SPDY where a server or a proxy does not take that. stdin may be nil.
func (c *cluster) exec(ctx context.Context, in container, command []string, stdin io.Reader, stdout, stderr io.Writer) error {
	options := corev1.PodExecOptions{Container: in.name, Command: command, Stdin: stdin != nil, Stdout: true, Stderr: true}
	url := c.client.Post().Namespace(in.namespace).Resource("pods").Name(in.pod).SubResource("exec").VersionedParams(&options, c.params).URL()
	webSocket, err := remotecommand.NewWebSocketExecutor(c.config, http.MethodGet, url.String())
	if err != nil {
		return err
	}
	spdy, err := remotecommand.NewSPDYExecutor(c.config, http.MethodPost, url)
	if err != nil {
		return err
	}
	executor, err := remotecommand.NewFallbackExecutor(webSocket, spdy, func(err error) bool {
		return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
	})
	if err != nil {
		return err
	}
	// Else the library logs each stream that Ctrl-C cuts off, over the user's table.
	quiet := klog.NewContext(ctx, klog.Logger{})
	return executor.StreamWithContext(quiet, remotecommand.StreamOptions{Stdin: stdin, Stdout: stdout, Stderr: stderr})
}
