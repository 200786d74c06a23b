package netpolicy

import (
	"context"
	"reflect"
	"time"

	nadv1 "github.com/k8snetworkplumbingwg/network-attachment-definition-client/pkg/apis/k8s.cni.cncf.io/v1"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/cache"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/dra/published"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/controller/fault"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

var policyResource = schema.GroupVersionResource{Group: "k8s.cni.cncf.io", Version: "v1beta1", Resource: "multi-networkpolicies"}

// source is one kind of object in the API, as Full, and how to keep it, as Kept.
type source[Full runtime.Object, Kept metav1.Object] struct {
	name    string
	example Full
	list    cache.ListWithContextFunc
	watch   cache.WatchFuncWithContext
	read    func(Full) Kept
	// matters, if set, is false for one whose coming and going changes no table.
	matters func(Kept) bool
}

// informer follows one kind. It keeps what it last knew while the API server is away.
type informer struct {
	name       string
	store      cache.Store
	controller cache.Controller
	// access is how the last call went.
	access fault.Last
}

// newInformer calls changed after each change of what is kept.
func newInformer[Full runtime.Object, Kept metav1.Object](s source[Full, Kept], changed func()) *informer {
	i := &informer{name: s.name}
	cameOrWent := func(object any) {
		if kept, ok := object.(Kept); !ok || s.matters == nil || s.matters(kept) {
			changed()
		}
	}
	i.store, i.controller = cache.NewInformerWithOptions(cache.InformerOptions{ObjectType: s.example,
		ListerWatcher: &cache.ListWatch{
			ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
				// At version 0 the server ignores the limit, and a whole cluster's pods would be in memory at once.
				options.ResourceVersion, options.ResourceVersionMatch, options.Limit = "", "", pageSize
				list, err := s.list(ctx, options)
				i.access.Set("listing "+s.name, err)
				return list, err
			},
			WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
				w, err := s.watch(ctx, options)
				// A server that cannot stream a list says so, and is then asked for pages.
				if !apierrors.IsInvalid(err) {
					i.access.Set("watching "+s.name, err)
				}
				return w, err
			}},
		Transform: func(object any) (any, error) {
			if full, ok := object.(Full); ok {
				return s.read(full), nil
			}
			return object, nil
		},
		Handler: cache.ResourceEventHandlerFuncs{AddFunc: cameOrWent, DeleteFunc: cameOrWent, UpdateFunc: func(before, after any) {
			if !reflect.DeepEqual(before, after) {
				changed()
			}
		}}})
	return i
}

const pageSize = 500

// itemsOf is empty for a nil informer.
func itemsOf[Kept metav1.Object](i *informer) (all []Kept) {
	if i == nil {
		return nil
	}
	for _, object := range i.store.List() {
		all = append(all, object.(Kept))
	}
	return all
}

func (s *Syncer) podSource() source[*corev1.Pod, *pod] {
	api := s.cfg.Client.CoreV1().Pods("")
	// A pod that has ended keeps its annotation, though its address may be another's.
	const running = "status.phase!=Succeeded,status.phase!=Failed"
	return source[*corev1.Pod, *pod]{name: "pods", example: &corev1.Pod{}, matters: (*pod).isOfInterest,
		read: func(full *corev1.Pod) *pod { return readPod(full, s.cfg.Node) },
		list: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			options.FieldSelector = running
			page, err := api.List(ctx, options)
			if err != nil {
				return nil, err
			}
			// The pages are kept until the last has come.
			for i := range page.Items {
				page.Items[i] = trimPod(&page.Items[i])
			}
			return page, nil
		},
		watch: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.FieldSelector = running
			return api.Watch(ctx, options)
		}}
}

func (s *Syncer) namespaceSource() source[*corev1.Namespace, *namespace] {
	api := s.cfg.Client.CoreV1().Namespaces()
	return source[*corev1.Namespace, *namespace]{name: "namespaces", example: &corev1.Namespace{}, watch: api.Watch,
		list: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			return api.List(ctx, options)
		},
		read: func(full *corev1.Namespace) *namespace {
			return &namespace{metav1.ObjectMeta{Name: full.Name, Labels: full.Labels}}
		}}
}

func (s *Syncer) claimSource() source[*resourceapi.ResourceClaim, *claim] {
	api := s.cfg.Client.ResourceV1().ResourceClaims("")
	return source[*resourceapi.ResourceClaim, *claim]{name: "resourceclaims", example: &resourceapi.ResourceClaim{}, watch: api.Watch, read: readClaim,
		matters: func(c *claim) bool { return len(c.held) > 0 },
		list: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			page, err := api.List(ctx, options)
			if err != nil {
				return nil, err
			}
			for i, full := range page.Items {
				page.Items[i] = resourceapi.ResourceClaim{ObjectMeta: metav1.ObjectMeta{Namespace: full.Namespace, Name: full.Name},
					Status: resourceapi.ResourceClaimStatus{Devices: full.Status.Devices}}
			}
			return page, nil
		}}
}

func readClaim(full *resourceapi.ResourceClaim) *claim {
	return &claim{metav1.ObjectMeta{Namespace: full.Namespace, Name: full.Name}, published.AddressesIn(full)}
}

// declaration is an object that may declare a network.
type declaration struct {
	// ObjectMeta has the namespace and name.
	metav1.ObjectMeta
	// network is empty if it declares none.
	network nodeapi.NetworkName
}

func (s *Syncer) definitionSource() source[*metav1.PartialObjectMetadata, *declaration] {
	resource := nadv1.SchemeGroupVersion.WithResource("network-attachment-definitions")
	return s.declarationSource(resource, networkName)
}

func (s *Syncer) classSource() source[*metav1.PartialObjectMetadata, *declaration] {
	resource := resourceapi.SchemeGroupVersion.WithResource("deviceclasses")
	return s.declarationSource(resource, func(_, name string) nodeapi.NetworkName { return published.NetworkOfClass(name) })
}

// declarationSource is empty while the cluster does not serve the resource, as without Multus.
func (s *Syncer) declarationSource(resource schema.GroupVersionResource,
	networkOf func(namespace, name string) nodeapi.NetworkName) source[*metav1.PartialObjectMetadata, *declaration] {
	api := s.metadata.Resource(resource)
	return source[*metav1.PartialObjectMetadata, *declaration]{name: resource.Resource, example: &metav1.PartialObjectMetadata{},
		read: func(full *metav1.PartialObjectMetadata) *declaration {
			return &declaration{metav1.ObjectMeta{Namespace: full.Namespace, Name: full.Name}, networkOf(full.Namespace, full.Name)}
		},
		list: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			page, err := api.List(ctx, options)
			if apierrors.IsNotFound(err) {
				return &metav1.PartialObjectMetadataList{}, nil
			}
			return page, err
		},
		watch: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			w, err := api.Watch(ctx, options)
			switch {
			case !apierrors.IsNotFound(err):
				return w, err
			case options.SendInitialEvents != nil:
				return nil, errNoStream
			}
			return idleWatch(), nil
		}}
}

// errNoStream is what a server answers that cannot stream a list.
var errNoStream = apierrors.NewInvalid(schema.GroupKind{Kind: "ListOptions"}, "", nil)

// idleWatch ends after a while without an event, and the informer then asks again.
func idleWatch() watch.Interface {
	const pause = 5 * time.Second
	events := make(chan watch.Event)
	time.AfterFunc(pause, func() { close(events) })
	return watch.NewProxyWatcher(events)
}

func policySource(client dynamic.Interface) source[*unstructured.Unstructured, *policy] {
	api := client.Resource(policyResource)
	return source[*unstructured.Unstructured, *policy]{name: policyResource.Resource, example: &unstructured.Unstructured{}, watch: api.Watch, read: readPolicy,
		list: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			page, err := api.List(ctx, options)
			// Without the CRD there are no policies. The watch then fails, and doctor says so.
			if apierrors.IsNotFound(err) {
				return &unstructured.UnstructuredList{}, nil
			}
			if err != nil {
				return nil, err
			}
			for i := range page.Items {
				page.Items[i].SetManagedFields(nil)
			}
			return page, nil
		}}
}
