package kubectl

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/gorilla/websocket"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// standIn is an API server with pods, as far as the plugin uses one: lists in pages, the
// access review, and exec over the WebSocket protocol v5.channel.k8s.io. make e2e has the real one.
type standIn struct {
	t    testing.TB
	pods []corev1.Pod
	// policies are the MultiNetworkPolicies that are in force.
	policies []json.RawMessage
	// isTenant refuses all but the namespace "team".
	isTenant bool
	// program answers a command. It may wait until ctx ends, when the caller has hung up.
	program func(ctx context.Context, pod string, command []string) output

	mu sync.Mutex
	// commands has each that was run, as "pod: arguments".
	commands []string
}

// output is a program's. With refusal, the API server cannot reach the node.
type output struct {
	stdout          any
	stderr, refusal string
	status          int
}

func running(name string) corev1.PodStatus {
	return corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{{Name: name, State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}}}}
}

// addAgent names the pod as its node.
func (s *standIn) addAgent(node string) *corev1.Pod {
	s.pods = append(s.pods, corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "rdma", Name: node, Labels: map[string]string{"app.kubernetes.io/name": "rdma-cm-plugin"},
		OwnerReferences: []metav1.OwnerReference{{Kind: "DaemonSet", Controller: new(true)}}},
		Spec: corev1.PodSpec{NodeName: node, HostNetwork: true, HostPID: true}, Status: running("agent")})
	return &s.pods[len(s.pods)-1]
}

func (s *standIn) addPod(name, node string, labels map[string]string) {
	s.pods = append(s.pods, corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: name, Labels: labels},
		Spec: corev1.PodSpec{NodeName: node, Containers: []corev1.Container{{Name: "main"}}}, Status: running("main")})
}

func respond(w http.ResponseWriter, code int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(body)
}

func refuse(w http.ResponseWriter, code int, reason metav1.StatusReason, message string) {
	respond(w, code, metav1.Status{TypeMeta: metav1.TypeMeta{Kind: "Status", APIVersion: "v1"}, Status: metav1.StatusFailure, Code: int32(code), Reason: reason, Message: message})
}

func (s *standIn) list(w http.ResponseWriter, r *http.Request) {
	namespace, query := r.PathValue("namespace"), r.URL.Query()
	if s.isTenant && namespace != "team" {
		refuse(w, http.StatusForbidden, metav1.StatusReasonForbidden, "pods is forbidden")
		return
	}
	selector := Must(labels.Parse(query.Get("labelSelector")))(s.t)
	all := slices.DeleteFunc(slices.Clone(s.pods), func(p corev1.Pod) bool {
		return namespace != "" && p.Namespace != namespace || !selector.Matches(labels.Set(p.Labels))
	})
	// A server may give fewer than the limit.
	first, _ := strconv.Atoi(query.Get("continue"))
	end := min(first+200, len(all))
	page := corev1.PodList{TypeMeta: metav1.TypeMeta{Kind: "PodList", APIVersion: "v1"}, Items: all[first:end]}
	if end < len(all) {
		page.Continue = strconv.Itoa(end)
	}
	respond(w, http.StatusOK, page)
}

func (s *standIn) get(w http.ResponseWriter, r *http.Request) {
	i := slices.IndexFunc(s.pods, func(p corev1.Pod) bool {
		return p.Namespace == r.PathValue("namespace") && p.Name == r.PathValue("name")
	})
	if i < 0 {
		refuse(w, http.StatusNotFound, metav1.StatusReasonNotFound, fmt.Sprintf("pods %q not found", r.PathValue("name")))
		return
	}
	respond(w, http.StatusOK, s.pods[i])
}

func (s *standIn) exec(w http.ResponseWriter, r *http.Request) {
	const stdout, stderr, result = 1, 2, 3
	pod, command := r.PathValue("name"), r.URL.Query()["command"]
	s.mu.Lock()
	s.commands = append(s.commands, pod+": "+strings.Join(command[1:], " "))
	s.mu.Unlock()
	out := s.program(r.Context(), pod, command)
	if out.refusal != "" {
		refuse(w, http.StatusInternalServerError, "", out.refusal)
		return
	}
	conn, err := (&websocket.Upgrader{Subprotocols: []string{"v5.channel.k8s.io"}}).Upgrade(w, r, nil)
	if err != nil {
		return
	}
	defer conn.Close()
	send := func(channel byte, content []byte) {
		_ = conn.WriteMessage(websocket.BinaryMessage, append([]byte{channel}, content...))
	}
	if out.stdout != nil {
		send(stdout, Must(json.Marshal(out.stdout))(s.t))
	}
	send(stderr, []byte(out.stderr))
	status := metav1.Status{Status: metav1.StatusSuccess}
	if out.status != 0 {
		status = metav1.Status{Status: metav1.StatusFailure, Reason: "NonZeroExitCode",
			Details: &metav1.StatusDetails{Causes: []metav1.StatusCause{{Type: "ExitCode", Message: strconv.Itoa(out.status)}}}}
	}
	send(result, Must(json.Marshal(status))(s.t))
	_ = conn.WriteMessage(websocket.CloseMessage, websocket.FormatCloseMessage(websocket.CloseNormalClosure, ""))
	_, _, _ = conn.ReadMessage() // the client's own close
}

// kubectl runs the plugin against the stand-in. Its context's namespace is "team".
func (s *standIn) kubectl(line string) (stdout, stderr string, err error) {
	return s.kubectlUntil(s.t.Context(), line)
}

func (s *standIn) kubectlUntil(ctx context.Context, line string) (stdout, stderr string, err error) {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /api/v1/pods", s.list)
	mux.HandleFunc("GET /api/v1/namespaces/{namespace}/pods", s.list)
	mux.HandleFunc("GET /api/v1/namespaces/{namespace}/pods/{name}", s.get)
	mux.HandleFunc("/api/v1/namespaces/{namespace}/pods/{name}/exec", s.exec)
	mux.HandleFunc("POST /apis/authorization.k8s.io/v1/selfsubjectaccessreviews", func(w http.ResponseWriter, _ *http.Request) {
		respond(w, http.StatusCreated, map[string]any{"status": map[string]bool{"allowed": !s.isTenant}})
	})
	mux.HandleFunc("GET /apis/k8s.cni.cncf.io/v1beta1/namespaces/team/multi-networkpolicies", func(w http.ResponseWriter, _ *http.Request) {
		respond(w, http.StatusOK, map[string]any{"items": s.policies})
	})
	server := httptest.NewServer(mux)
	defer server.Close()
	kubeconfig := s.t.TempDir() + "/kubeconfig"
	OK(s.t, os.WriteFile(kubeconfig, fmt.Appendf(nil, `{"apiVersion": "v1", "kind": "Config", "current-context": "c",
		"contexts": [{"name": "c", "context": {"cluster": "c", "namespace": "team"}}], "clusters": [{"name": "c", "cluster": {"server": %q}}]}`, server.URL), 0o600))
	s.commands = nil
	var out, notes bytes.Buffer
	cmd := NewCommand("test")
	cmd.SetOut(&out)
	cmd.SetErr(&notes)
	cmd.SetArgs(append(strings.Fields(line), "--kubeconfig", kubeconfig))
	err = cmd.ExecuteContext(ctx)
	return out.String(), notes.String(), err
}

// must requires success, and returns the output.
func (s *standIn) must(line string) string {
	s.t.Helper()
	out, _, err := s.kubectl(line)
	OK(s.t, err)
	return out
}

func (s *standIn) ran() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(slices.Values(s.commands))
}
