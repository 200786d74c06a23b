//go:build kubernetes

package kubernetes

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// multus stands in for Multus, as the last plugin of the cluster's network. It
// calls the networks that a pod's annotation names as Multus does: as net1, net2
// and so on, each with the kubelet's next device as deviceID and pciBusID, and the
// same two capability arguments. The test leaves the API server's networks in a
// file for it. A pod's networks must share one resource.
func multus() {
	delegate := func(args *skel.CmdArgs) error {
		var conf struct {
			PrevResult    json.RawMessage
			RuntimeConfig map[string]map[string]string
		}
		var networks map[string]network
		saved, _ := os.ReadFile("/mnt/networks.json")
		if err := json.Unmarshal(args.StdinData, &conf); err != nil {
			return err
		}
		_ = json.Unmarshal(saved, &networks) // there are none before the chart is installed
		annotation := conf.RuntimeConfig["io.kubernetes.cri.pod-annotations"]["k8s.v1.cni.cncf.io/networks"]
		for index, name := range strings.Split(annotation, ",") {
			n, known := networks[name]
			if !known {
				continue
			}
			if err := callNetwork(args, n, index); err != nil {
				return err
			}
		}
		if os.Getenv("CNI_COMMAND") == "ADD" {
			_, _ = os.Stdout.Write(conf.PrevResult)
		}
		return nil
	}
	skel.PluginMainFuncs(skel.CNIFuncs{Add: delegate, Del: delegate, Check: func(*skel.CmdArgs) error { return nil }}, version.All, "")
}

func callNetwork(args *skel.CmdArgs, n network, index int) error {
	var pod struct {
		types.CommonArgs
		K8S_POD_NAME, K8S_POD_NAMESPACE, K8S_POD_UID types.UnmarshallableString //nolint:revive // CNI_ARGS are matched by field name
	}
	if err := types.LoadArgs(args.Args, &pod); err != nil {
		return err
	}
	ctx, name, namespace := context.Background(), string(pod.K8S_POD_NAME), string(pod.K8S_POD_NAMESPACE)
	conf := &libcni.RuntimeConf{ContainerID: args.ContainerID, NetNS: args.Netns, IfName: fmt.Sprint("net", index+1), Args: [][2]string{{"IgnoreUnknown", "true"},
		{"K8S_POD_NAMESPACE", namespace}, {"K8S_POD_NAME", name}, {"K8S_POD_INFRA_CONTAINER_ID", args.ContainerID}, {"K8S_POD_UID", string(pod.K8S_POD_UID)}}}
	if ids, _ := nodeapi.Client(nodeapi.DefaultSocket).Devices(ctx, record.Pod{Name: name, Namespace: namespace}, n.Resource); len(ids) > index {
		n.Config = fmt.Sprintf(`{"deviceID": %q, "pciBusID": %[1]q, %s`, ids[index], n.Config[1:])
		conf.CapabilityArgs = map[string]any{"deviceID": ids[index], "CNIDeviceInfoFile": "/run/k8s.cni.cncf.io/devinfo/cni/" + args.ContainerID}
	}
	plugin, err := libcni.NetworkPluginConfFromBytes([]byte(n.Config))
	if err != nil {
		return err
	}
	cni := libcni.NewCNIConfigWithCacheDir(filepath.SplitList(args.Path), "/run/multus", nil)
	if os.Getenv("CNI_COMMAND") == "DEL" {
		return cni.DelNetwork(ctx, plugin, conf)
	}
	_, err = cni.AddNetwork(ctx, plugin, conf)
	return err
}
