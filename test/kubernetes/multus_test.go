//go:build kubernetes

package kubernetes

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/types/create"
	"github.com/containernetworking/cni/pkg/version"
	nadv1 "github.com/k8snetworkplumbingwg/network-attachment-definition-client/pkg/apis/k8s.cni.cncf.io/v1"
	nadutils "github.com/k8snetworkplumbingwg/network-attachment-definition-client/pkg/utils"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
)

// multus stands in for Multus, as the last plugin of the cluster's network. It reads the annotation and the networks, and writes
// the status and device-info files, through the library that Multus uses. It sends plugins what Multus's pkg/types/conf.go does:
//   - a config is a list only if it has no type;
//   - every plugin gets the kubelet's next device of the network's resource, as deviceID and pciBusID;
//   - with a device come the capability arguments deviceID and CNIDeviceInfoFile;
//   - DEL gets the configs that ADD got, last first.
//
// No test here asks for an address, a MAC, a GUID or cni-args in the annotation.
func multus() {
	skel.PluginMainFuncs(skel.CNIFuncs{Add: multusAdd, Del: multusDel, Check: func(*skel.CmdArgs) error { return nil }}, version.All, "")
}

// delegate is one network of one pod.
type delegate struct {
	Network, Resource, DeviceID, DeviceInfoFile string
	Config                                      json.RawMessage
	Runtime                                     libcni.RuntimeConf
}

type podArgs struct {
	types.CommonArgs
	K8S_POD_NAME, K8S_POD_NAMESPACE, K8S_POD_UID types.UnmarshallableString //nolint:revive // CNI_ARGS are matched by field name
}

func delegatesFile(args *skel.CmdArgs) string { return "/run/multus/" + args.ContainerID }

func multusAdd(args *skel.CmdArgs) error {
	var conf struct{ PrevResult json.RawMessage }
	var names podArgs
	if err := errors.Join(json.Unmarshal(args.StdinData, &conf), types.LoadArgs(args.Args, &names)); err != nil {
		return err
	}
	config, err := clientcmd.BuildConfigFromFlags("", "/mnt/kubeconfig")
	if err != nil {
		return err
	}
	client := kubernetes.NewForConfigOrDie(config)
	pod, err := client.CoreV1().Pods(string(names.K8S_POD_NAMESPACE)).Get(context.Background(), string(names.K8S_POD_NAME), metav1.GetOptions{})
	if err != nil {
		return err
	}
	delegates, err := delegatesOf(client, pod, args)
	if err != nil {
		return err
	}
	saved, _ := json.Marshal(delegates)
	cluster, err := create.CreateFromBytes(conf.PrevResult)
	if err := errors.Join(err, atomicfile.Write(delegatesFile(args), saved, 0o600)); err != nil {
		return err
	}
	statuses, err := nadutils.CreateNetworkStatuses(cluster, "cluster", true, nil)
	for i := 0; i < len(delegates) && err == nil; i++ {
		var more []*nadv1.NetworkStatus
		more, err = delegates[i].add(args.Path)
		statuses = append(statuses, more...)
	}
	if err != nil {
		return err
	}
	var values []nadv1.NetworkStatus
	for _, status := range statuses {
		values = append(values, *status)
	}
	return errors.Join(nadutils.SetNetworkStatus(client, pod, values), cluster.Print())
}

func delegatesOf(client kubernetes.Interface, pod *corev1.Pod, args *skel.CmdArgs) (delegates []delegate, err error) {
	if pod.Annotations[nadv1.NetworkAttachmentAnnot] == "" {
		return nil, nil
	}
	requests, err := nadutils.ParsePodNetworkAnnotation(pod)
	if err != nil {
		return nil, err
	}
	devices, err := devicesOf(pod)
	if err != nil {
		return nil, err
	}
	for i, request := range requests {
		var network nadv1.NetworkAttachmentDefinition
		raw, err := client.CoreV1().RESTClient().Get().AbsPath("/apis/k8s.cni.cncf.io/v1/namespaces", request.Namespace, "network-attachment-definitions", request.Name).DoRaw(context.Background())
		if err := errors.Join(err, json.Unmarshal(raw, &network)); err != nil {
			return nil, err
		}
		d := delegate{Network: request.Namespace + "/" + request.Name, Resource: network.Annotations["k8s.v1.cni.cncf.io/resourceName"],
			Runtime: libcni.RuntimeConf{ContainerID: args.ContainerID, NetNS: args.Netns, IfName: cmp.Or(request.InterfaceRequest, fmt.Sprint("net", i+1)),
				Args: [][2]string{{"IgnoreUnknown", "true"}, {"K8S_POD_NAMESPACE", pod.Namespace}, {"K8S_POD_NAME", pod.Name},
					{"K8S_POD_INFRA_CONTAINER_ID", args.ContainerID}, {"K8S_POD_UID", string(pod.UID)}}}}
		d.Config, err = nadutils.GetCNIConfig(&network, "")
		if err != nil {
			return nil, err
		}
		if left := devices[d.Resource]; len(left) > 0 {
			d.DeviceID, devices[d.Resource] = left[0], left[1:]
			d.DeviceInfoFile = nadutils.GetCNIDeviceInfoPath(fmt.Sprintf("%s-%s_%s", d.Network, args.ContainerID, d.Runtime.IfName))
			d.Runtime.CapabilityArgs = map[string]any{"deviceID": d.DeviceID, "CNIDeviceInfoFile": d.DeviceInfoFile}
		}
		delegates = append(delegates, d)
	}
	return delegates, nil
}

// devicesOf is by resource.
func devicesOf(pod *corev1.Pod) (map[string][]string, error) {
	sockets, _ := filepath.Glob("/var/lib/*/pod-resources/kubelet.sock")
	conn, err := grpc.NewClient("unix://"+sockets[0], grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	list, err := podresources.NewPodResourcesListerClient(conn).List(context.Background(), &podresources.ListPodResourcesRequest{})
	devices := map[string][]string{}
	for _, p := range list.GetPodResources() {
		for _, container := range p.GetContainers() {
			for _, d := range container.GetDevices() {
				if p.GetName() == pod.Name && p.GetNamespace() == pod.Namespace {
					devices[d.GetResourceName()] = append(devices[d.GetResourceName()], d.GetDeviceIds()...)
				}
			}
		}
	}
	return devices, err
}

// plugins gives a list of one for a single config, which libcni runs just as it does that config.
func (d *delegate) plugins() (*libcni.NetworkConfigList, error) {
	var list *libcni.NetworkConfigList
	single, err := libcni.NetworkPluginConfFromBytes(d.Config)
	if err == nil {
		list = &libcni.NetworkConfigList{Name: single.Network.Name, CNIVersion: single.Network.CNIVersion, Plugins: []*libcni.PluginConfig{single}, Bytes: d.Config}
	} else if list, err = libcni.NetworkConfFromBytes(d.Config); err != nil {
		return nil, err
	}
	for i := 0; i < len(list.Plugins) && d.DeviceID != "" && err == nil; i++ {
		list.Plugins[i], err = libcni.InjectConf(list.Plugins[i], map[string]any{"deviceID": d.DeviceID, "pciBusID": d.DeviceID})
	}
	return list, err
}

func multusCNI(path string) *libcni.CNIConfig {
	return libcni.NewCNIConfigWithCacheDir(filepath.SplitList(path), "/run/multus", nil)
}

func (d *delegate) add(path string) ([]*nadv1.NetworkStatus, error) {
	plugins, err := d.plugins()
	if err != nil {
		return nil, err
	}
	// Neither the device plugin nor a CNI plugin need have written device info.
	if d.DeviceID != "" {
		_ = nadutils.CopyDeviceInfoForCNIFromDP(d.DeviceInfoFile, d.Resource, d.DeviceID)
	}
	result, err := multusCNI(path).AddNetworkList(context.Background(), plugins, &d.Runtime)
	if err != nil {
		return nil, err
	}
	info, _ := nadutils.LoadDeviceInfoFromCNI(d.DeviceInfoFile)
	return nadutils.CreateNetworkStatuses(result, d.Network, false, info)
}

func multusDel(args *skel.CmdArgs) (failures error) {
	var delegates []delegate
	saved, _ := os.ReadFile(delegatesFile(args))
	_ = json.Unmarshal(saved, &delegates) // an ADD that failed early has left none
	for _, d := range slices.Backward(delegates) {
		plugins, err := d.plugins()
		if err == nil {
			err = multusCNI(args.Path).DelNetworkList(context.Background(), plugins, &d.Runtime)
		}
		failures = errors.Join(failures, err, nadutils.CleanDeviceInfoForCNI(d.DeviceInfoFile))
	}
	if failures != nil {
		return failures
	}
	return atomicfile.Remove(delegatesFile(args))
}
