//go:build kubernetes

package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"

	nadv1 "github.com/k8snetworkplumbingwg/network-attachment-definition-client/pkg/apis/k8s.cni.cncf.io/v1"
	nadutils "github.com/k8snetworkplumbingwg/network-attachment-definition-client/pkg/utils"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	"sigs.k8s.io/yaml"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kube"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// standInVFs is the variable that makes the test's program the SR-IOV device plugin, with those VFs.
const standInVFs = "STAND_IN_VFS"

const operatorsResource = "openshift.io/roce"

// sriovPlugin stands in for the SR-IOV device plugin. For a VF without an RDMA device its
// Allocate (pkg/resources/server.go) names no device file, sets two variables and stores the device info.
type sriovPlugin struct {
	api.UnimplementedDevicePluginServer
	vfs []string
}

func sriovDevicePlugin(vfs []string) error {
	const endpoint = "openshift.io_roce.sock"
	l, err := net.Listen("unix", api.DevicePluginPath+endpoint)
	if err != nil {
		return err
	}
	server, served := grpc.NewServer(), make(chan error)
	api.RegisterDevicePluginServer(server, &sriovPlugin{vfs: vfs})
	go func() { served <- server.Serve(l) }()
	kubelet, err := grpc.NewClient("unix://"+api.KubeletSocket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err == nil {
		_, err = api.NewRegistrationClient(kubelet).Register(context.Background(), &api.RegisterRequest{Version: api.Version, Endpoint: endpoint, ResourceName: operatorsResource})
	}
	if err != nil {
		return err
	}
	return <-served
}

func (*sriovPlugin) GetDevicePluginOptions(context.Context, *api.Empty) (*api.DevicePluginOptions, error) {
	return &api.DevicePluginOptions{}, nil
}

func (p *sriovPlugin) ListAndWatch(_ *api.Empty, stream grpc.ServerStreamingServer[api.ListAndWatchResponse]) error {
	var list api.ListAndWatchResponse
	for _, vf := range p.vfs {
		list.Devices = append(list.Devices, &api.Device{ID: vf, Health: api.Healthy})
	}
	err := stream.Send(&list)
	<-stream.Context().Done()
	return err
}

// Allocate is for containers with one VF.
func (*sriovPlugin) Allocate(_ context.Context, r *api.AllocateRequest) (*api.AllocateResponse, error) {
	vf := r.GetContainerRequests()[0].GetDevicesIds()[0]
	const variable = "PCIDEVICE_OPENSHIFT_IO_ROCE"
	env := map[string]string{variable: vf, variable + "_INFO": fmt.Sprintf(`{%q:{"generic":{"deviceID":%[1]q}}}`, vf)}
	info := &nadv1.DeviceInfo{Type: nadv1.DeviceInfoTypePCI, Version: nadv1.DeviceInfoVersion, Pci: &nadv1.PciDevice{PciAddress: vf}}
	err := errors.Join(nadutils.CleanDeviceInfoForDP(operatorsResource, vf), nadutils.SaveDeviceInfoForDP(operatorsResource, vf, info))
	return &api.AllocateResponse{ContainerResponses: []*api.ContainerAllocateResponse{{Envs: env}}}, err
}

// addOperatorsNetwork makes of the example's SriovNetwork the keys that the operator's template
// (sriov-cni-config.yaml) gives it. The lab has neither whereabouts nor VFs with RDMA.
func (c *cluster) addOperatorsNetwork() {
	var network struct {
		Spec struct {
			VLAN        int
			MetaPlugins string
		}
	}
	OK(c.t, yaml.Unmarshal([]byte(strings.Split(c.example("operator-networks.yaml"), "---\n")[0]), &network))
	config := fmt.Sprintf(`{"cniVersion":"1.0.0","name":"roce","plugins":[{"type":"sriov","vlan":%d,"vlanQoS":0,"logLevel":"info","ipam":{"type":"host-local","subnet":"192.0.2.0/24"}},%s]}`,
		network.Spec.VLAN, strings.Replace(network.Spec.MetaPlugins, "}", `, "softRoCE": true}`, 1))
	c.apply(fmt.Sprintf(`{"apiVersion": "k8s.cni.cncf.io/v1", "kind": "NetworkAttachmentDefinition", "spec": {"config": %q},
		"metadata": {"name": "roce", "annotations": {"k8s.v1.cni.cncf.io/resourceName": %q}}}`, config, operatorsResource))
}

// restartContainerd changes its config first.
func (c *cluster) restartContainerd(from, to string) {
	c.onNode(fmt.Sprintf("sed -i 's/%s/%s/' /run/containerd.toml; kill $(cat /run/containerd.pid); sleep 2; until ctr version; do sleep 1; done", from, to))
}

func (c *cluster) awaitDoctor(text string) {
	c.t.Helper()
	Eventually(c.t, "doctor says: "+text, func() bool { return strings.Contains(c.doctor(), text) })
}

func TestClusterBesideAnOperator(t *testing.T) {
	c, step := bootCluster(t, "/var/lib/moved")
	helm := "rdma-cm-plugin deploy/helm -n kube-system --set image.repository=lab.invalid/rdma-cm-plugin,paths.kubelet=/var/lib/moved " +
		"--wait --timeout 4m -f " + c.write("api.yaml", apiServerEnv)

	step("a moved kubelet, and a runtime with CDI off")
	c.restartContainerd("enable_cdi = true", "enable_cdi = false")
	c.run("helm install %s -f examples/roce.yaml", helm)
	c.offers("roce", "7")
	Contains(t, c.doctor(), "rdma-cm-plugin.io/roce is registered, with 7 VFs", "has CDI off")
	c.addPod(1, "waiting", sleeper...)
	c.awaitEvent("waiting", "has CDI off: set enable_cdi = true")
	c.restartContainerd("enable_cdi = false", "enable_cdi = true")
	c.awaitPod("waiting")
	Contains(t, c.doctor(), "takes CDI devices")
	Contains(t, c.run("kubectl get pod waiting -o jsonpath={.metadata.annotations}"), "device-info", "pf-pci-address", "rdma-device")

	step("a container that starts again without its CDI spec, as after a reboot")
	c.onNode("rm /run/cdi/*; for task in $(ctr -n k8s.io containers ls -q 'labels.\"io.kubernetes.container.name\"==rping'); do ctr -n k8s.io tasks kill -s KILL $task; done")
	c.run("kubectl wait --for jsonpath={.status.containerStatuses[0].restartCount}=1 --timeout 4m pod/waiting")
	c.awaitPod("waiting")
	Contains(t, c.run("kubectl exec waiting -- busybox ls /dev/infiniband /opt/rdma-cm-plugin"), "uverbs", kube.PreloadName)

	step("a pod with hostNetwork")
	c.addPod(1, "host", append(sleeper, "terminationGracePeriodSeconds", "hostNetwork: true\n  terminationGracePeriodSeconds")...)
	c.awaitEvent("host", "no network has given the pod VF")
	c.run("kubectl delete pods --all")

	step("VFs that are the host's, and another device plugin's")
	vfs := strings.Fields(c.onNode("for n in 0 1 2; do basename $(readlink /sys/class/net/pf0/device/virtfn$n); done"))
	c.onNode(fmt.Sprintf("ip addr add 203.0.113.1/24 dev $(ls /sys/bus/pci/devices/%s/net); %s='%s %s' /opt/cni/bin/multus >/mnt/sriov.log 2>&1 &", vfs[0], standInVFs, vfs[1], vfs[2]))
	c.offers("roce", "4")
	Contains(t, c.doctor(), "the host has an address on", "another device plugin offers it, as "+operatorsResource)

	step("chained after sriov, without NRI")
	c.addOperatorsNetwork()
	operators := []string{"networks: rdma", "networks: roce", "rdma-cm-plugin.io/roce", operatorsResource}
	c.addPod(0, "rping-server", operators...)
	c.awaitEvent("rping-server", "set the chart's nri.enabled")

	step("and with it")
	c.restartContainerd("disable = false", "disable = true")
	c.run("helm upgrade %s -f examples/beside-operator.yaml", helm)
	c.awaitDoctor("the agent is not registered with the runtime")
	c.awaitEvent("rping-server", "turn NRI on in the runtime")
	c.restartContainerd("disable = true", "disable = false")
	c.awaitPod("rping-server")
	c.run("helm test rdma-cm-plugin -n kube-system")
	c.pod(1, "client", append(operators, sleeper...)...)
	Contains(t, c.rping("client", c.addressOf("rping-server")), "ping data: rdma-ping-0")
	Contains(t, c.run(agent+" stats --pod client"), "rtu")
	Equal(t, "the client's devices", len(strings.Fields(c.run("kubectl exec client -- busybox ls /dev/infiniband"))), 1)

	step("a container that is made while the agent is away")
	c.setAgents(false)
	c.onNode(`for task in $(ctr -n k8s.io containers ls -q 'labels."io.kubernetes.container.name"==rping,labels."io.kubernetes.pod.name"==client'); do
		ctr -n k8s.io tasks kill -s KILL $task; done`)
	const restarted = "kubectl wait --for jsonpath={.status.containerStatuses[0].restartCount}=%d --timeout 4m pod/client"
	c.run(restarted, 1)
	c.awaitPod("client")
	Equal(t, "whether it has the library", strings.Contains(c.run("kubectl exec client -- busybox env"), kube.PreloadPath), false)
	c.setAgents(true)
	c.run(restarted, 2)
	c.awaitPod("client")
	Contains(t, c.rping("client", c.addressOf("rping-server")), "ping data: rdma-ping-0")
	Equal(t, "the server's restarts", c.run("kubectl get pod rping-server -o jsonpath={.status.containerStatuses[0].restartCount}"), "0")
	c.run("kubectl delete pods --all")
	c.awaitOnNode("the VFs are back", listVFs+" | wc -l; ls /sys/class/infiniband /var/lib/rdma-cm-plugin/attachments | grep -c -e rxe -e json", "7\n0\n")
}
