package nodeapi

import (
	"cmp"
	"context"
	"net/http"
	"net/url"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// These calls are the CNI plugin's. The rest of the package builds on a laptop too, for the kubectl plugin.

// IdentityOf names an attachment's pod.
func IdentityOf(a *record.Attachment) Identity {
	return Identity{Pod: cmp.Or(a.Pod.Name, a.ContainerID), Namespace: a.Pod.Namespace, UID: a.Pod.UID}
}

func attachmentRoute(k record.Key) string {
	return "attachments/" + url.PathEscape(k.ContainerID) + "/" + url.PathEscape(k.IfName)
}

// Attach has the agent serve an attachment. Repeating it is harmless.
func (c Client) Attach(ctx context.Context, a *record.Attachment) error {
	_, err := Put[Scope](ctx, c, attachmentRoute(a.Key), a)
	return err
}

// Attachment reads how an attachment is served.
func (c Client) Attachment(ctx context.Context, k record.Key) (Scope, error) {
	return Get[Scope](ctx, c, attachmentRoute(k), nil)
}

// AttachmentWithLevel is Attachment with the service level, for which the agent may have to ask the fabric.
func (c Client) AttachmentWithLevel(ctx context.Context, k record.Key) (Scope, error) {
	return Get[Scope](ctx, c, attachmentRoute(k), url.Values{"serviceLevel": {"true"}})
}

// Detach returns when the attachment's connections are disconnected and the
// agent has let go of its device. Repeating it is harmless.
func (c Client) Detach(ctx context.Context, k record.Key) error {
	_, err := Call[struct{}](ctx, c, http.MethodDelete, attachmentRoute(k), nil, nil)
	return err
}

// Devices lists what the kubelet has allocated to a pod from a resource.
func (c Client) Devices(ctx context.Context, pod record.Pod, resource string) ([]string, error) {
	return Get[[]string](ctx, c, "devices", url.Values{"pod": {pod.Name}, "namespace": {pod.Namespace}, "resource": {resource}})
}
