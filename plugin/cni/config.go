package cni

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"net"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/utils"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/plugin"
)

// config is a network's configuration, with what the runtime added to it.
type config struct {
	types.PluginConf
	raw map[string]json.RawMessage

	plugin.Request
	agent    nodeapi.Client
	store    record.Store
	deviceID string
	pod      record.Pod

	pkey                     mad.PKey
	trafficClass, hopLimit   uint8
	hasPKey, hasTrafficClass bool
	policy                   *policy.Policy
	allowDEVX, allowCMOnly   bool

	// resourceName has the agent ask the kubelet for the VFs, which are named interfacePrefix and a number.
	resourceName, interfacePrefix string
	deviceInfoFile                string
	awaitingGUID, probeAddresses  bool

	// These are nil unless the ipam is of the type node-blocks. blockIPAM is then what host-local gets.
	block     *nodeapi.BlockRequest
	blockIPAM map[string]json.RawMessage

	logLevel zapcore.Level
	logFile  string
	warnings []string
}

func parseMAC(s string) (net.HardwareAddr, error) {
	mac, err := net.ParseMAC(s)
	if err != nil || len(mac) != 6 || mac[0]&1 != 0 || slices.Max(mac) == 0 {
		return nil, fmt.Errorf("%q is not a unicast MAC such as 02:00:00:00:00:07", s)
	}
	return mac, nil
}

func parseGUID(s string) (mad.GUID, error) {
	g, err := mad.ParseGUID(s)
	if err == nil && (g == 0 || g == math.MaxUint64) {
		err = fmt.Errorf("%v means no GUID; leave the key out to have one chosen", g)
	}
	return g, err
}

func parseName(s string) (string, error) {
	if err := utils.ValidateInterfaceName(s); err != nil {
		return "", fmt.Errorf("%q: %s", s, err.Msg)
	}
	return s, nil
}

func parsePath(s string) (string, error) {
	if !filepath.IsAbs(s) {
		return "", fmt.Errorf("%q is not an absolute path", s)
	}
	return s, nil
}

// parseConfig returns a usable config even with an error, as far as it got:
// DEL must work from the config that ADD refused.
func parseConfig(stdin []byte, args string) (c *config, err error) {
	c = &config{agent: nodeapi.DefaultSocket, store: record.DefaultDir}
	if err := json.Unmarshal(stdin, &c.raw); err != nil {
		return c, fmt.Errorf("the network config is not a JSON object: %w", err)
	}
	err = json.Unmarshal(stdin, &c.PluginConf)
	top, env := &object{values: c.raw, err: &err}, envArgs(args, &err)
	runtime, cniArgs := top.child("runtimeConfig"), top.child("args").child("cni")

	c.agent = cmp.Or(nodeapi.Client(parsed(top, "agentSocket", parsePath)), c.agent)
	c.store = cmp.Or(record.Store(parsed(top, "stateDir", parsePath)), c.store)
	c.readLogging(top, cniArgs)
	if top.raw("plugins") != nil {
		top.fail("plugins", `a config with a "type" is a single plugin's, and its list would be ignored; remove the "type" that is beside "plugins"`)
	}
	c.pod = record.Pod{Name: env.text("K8S_POD_NAME"), Namespace: env.text("K8S_POD_NAMESPACE"), UID: env.text("K8S_POD_UID")}
	c.deviceInfoFile = parsed(runtime, "CNIDeviceInfoFile", parsePath)

	c.readDevice(top, runtime)
	c.probeAddresses = top.raw("probeAddresses") == nil || top.isOn("probeAddresses")
	c.readNodeBlocks(top)
	c.readScope(top)
	c.GrantedPKey = cniArgs.pkey("pkey")
	c.readAdmin(top)
	for _, from := range []*object{top, env, cniArgs, runtime} {
		if mac := parsed(from, "mac", parseMAC); mac != nil {
			c.MAC = mac
		}
	}
	c.GUID = cmp.Or(parsed(runtime, "infinibandGUID", parseGUID), parsed(cniArgs, "guid", parseGUID), parsed(env, "guid", parseGUID), parsed(top, "guid", parseGUID))
	c.RDMAName = parsed(cniArgs, "rdmaDeviceName", parseName)
	c.awaitingGUID = top.isOn("ibKubernetesEnabled") && (cniArgs.text("mellanox.infiniband.app") != "configured" || c.GUID == 0)
	for _, key := range []string{"vfioPciMode", "publishPfGuid"} {
		if top.isOn(key) {
			top.fail(key, "a VF bound to vfio-pci has no QP 1 for the agent to serve; keep ib-sriov-cni for this network")
		}
	}
	c.noteNearMisses(top)
	return c, err
}

// readLogging takes any level, as sriov-cni does.
func (c *config) readLogging(top, cniArgs *object) {
	levels := map[string]zapcore.Level{"": zap.WarnLevel, "debug": zap.DebugLevel, "info": zap.InfoLevel,
		"warning": zap.WarnLevel, "warn": zap.WarnLevel, "error": zap.ErrorLevel, "panic": zap.PanicLevel}
	name := top.text("logLevel")
	level, known := levels[strings.ToLower(name)]
	if !known {
		level = zap.WarnLevel
		c.warnings = append(c.warnings, fmt.Sprintf("logLevel %q is not one of debug, info, warning, error and panic, so it counts as warning", name))
	}
	if cniArgs.isOn("debug") {
		level = zap.DebugLevel
	}
	c.logFile, c.logLevel = top.text("logFile"), level
}

func (c *config) readDevice(top, runtime *object) {
	c.Bridge, c.CreateBridge = parsed(top, "bridge", parseName), top.isOn("createBridge")
	c.SoftRoCE, c.Isolate = top.isOn("softRoCE"), top.isOn("rdmaIsolation")
	c.RequireRDMA, c.AllowUDP = top.isOn("requireRDMA"), top.isOn("allowUDP")
	if c.RequireRDMA && c.AllowUDP {
		top.fail("allowUDP", `a network has either "allowUDP" or "requireRDMA"`)
	}
	c.MTU, _ = top.number("mtu", 0, 65520)
	c.resourceName, c.interfacePrefix = top.text("resourceName"), cmp.Or(parsed(top, "interfacePrefix", parseName), "rdma")
	if v := top.raw("master"); json.Unmarshal(v, &c.Masters) != nil {
		c.Masters = strings.FieldsFunc(top.text("master"), func(r rune) bool { return r == ',' || r == ' ' })
	}
	if c.Bridge != "" && len(c.Masters) > 0 {
		top.fail("bridge", `a network has either "bridge" or "master"`)
	}
	if err := c.useDevice(cmp.Or(runtime.text("deviceID"), top.text("deviceID"))); err != nil {
		top.fail("deviceID", "%v", err)
	}
}

// useDevice takes a PCI address, or for a software VF the name of its place in the pool.
func (c *config) useDevice(id string) (err error) {
	pci, notPCI := sysfs.ParsePCI(id)
	c.deviceID, c.Device = cmp.Or(string(pci), id), pci
	switch {
	case c.Bridge != "" && notPCI == nil:
		return errors.New(`a network has either "bridge" or a device`)
	case c.Bridge != "" || id == "" || c.raw["prevResult"] != nil:
		return nil
	}
	return notPCI
}

func (c *config) readScope(top *object) {
	given := top.pkey("pkey")
	c.pkey, c.hasPKey = cmp.Or(given, mad.DefaultPKey), given != 0
	if top.choice("membership", "full", "limited") == 1 {
		c.pkey = c.pkey.Partition()
	}
	class, hasClass := top.number("trafficClass", 0, 255)
	c.hasTrafficClass = hasClass
	hops, _ := top.number("hopLimit", 1, 255)
	c.trafficClass, c.hopLimit = uint8(class), uint8(hops)
	c.allowDEVX, c.allowCMOnly = top.isOn("allowDEVX"), top.isOn("allowCMOnly")
	c.readPolicy(top)
}

// readPolicy fails closed: CNI has unknown keys ignored, and an ignored policy allows everyone.
func (c *config) readPolicy(top *object) {
	top.known = append(top.known, "policy")
	for _, key := range slices.Sorted(maps.Keys(top.values)) {
		isPolicy := strings.EqualFold(key, "policy")
		switch {
		case isPolicy && c.policy != nil:
			top.fail(key, "the network has a second policy: join them")
		case isPolicy:
			var err error
			c.policy, err = policy.Parse(top.values[key])
			if err != nil {
				top.fail(key, "%v", err)
			}
		case looksLikePolicy(key, top.values[key]):
			top.fail(key, `this key would be ignored; a network's rules go under "policy"`)
		}
	}
}

// looksLikePolicy reports a misspelt policy key, and a policy's own keys that have slipped out of it.
func looksLikePolicy(key string, value json.RawMessage) bool {
	isPolicyKey := func(key string) bool {
		return slices.Contains([]string{"default", "rules", "partitions", "disconnect"}, strings.ToLower(key))
	}
	if slices.Contains([]string{"ipam", "args", "runtimeConfig", "capabilities", "dns", "prevResult"}, key) {
		return false
	}
	var object map[string]json.RawMessage
	var list []map[string]json.RawMessage
	var word string
	_, _, _ = json.Unmarshal(value, &object), json.Unmarshal(value, &list), json.Unmarshal(value, &word) // it is one of them at most
	switch {
	case object != nil:
		return strings.HasPrefix(strings.ToLower(key), "pol") || slices.ContainsFunc(slices.Collect(maps.Keys(object)), isPolicyKey)
	case len(list) > 0:
		return isPolicyKey(key) || strings.HasPrefix(strings.ToLower(key), "pol") || list[0]["action"] != nil
	}
	return isPolicyKey(key) && word == string(policy.Deny)
}

func (c *config) readAdmin(top *object) {
	var edits []func(*record.VFAdmin)
	edit := func(key string, given bool, f func(*record.VFAdmin)) {
		if given {
			c.AdminKeys, edits = append(c.AdminKeys, key), append(edits, f)
		}
	}
	vlan, hasVLAN := top.number("vlan", 0, 4094)
	qos, _ := top.number("vlanQoS", 0, 7)
	proto := top.choice("vlanProto", "802.1q", "802.1ad")
	if vlan == 0 && qos != 0 {
		top.fail("vlanQoS", "it needs a vlan other than 0")
	} else if vlan == 0 && proto == 1 {
		top.fail("vlanProto", "802.1ad needs a vlan other than 0")
	}
	edit("vlan", hasVLAN, func(a *record.VFAdmin) { a.VLAN, a.QoS, a.VLANProto = vlan, qos, []int{0x8100, 0x88a8}[max(proto, 0)] })
	spoofCheck, given := top.flag("spoofchk")
	edit("spoofchk", given, func(a *record.VFAdmin) { a.SpoofCheck = spoofCheck })
	trust, given := top.flag("trust")
	edit("trust", given, func(a *record.VFAdmin) { a.Trust = trust })
	state := top.choice("link_state", "auto", "enable", "disable")
	edit("link_state", state >= 0, func(a *record.VFAdmin) { a.LinkState = uint32(state) })
	least, given := top.number("min_tx_rate", 0, math.MaxInt32)
	edit("min_tx_rate", given, func(a *record.VFAdmin) { a.MinTxRate = least })
	most, given := top.number("max_tx_rate", 0, math.MaxInt32)
	edit("max_tx_rate", given, func(a *record.VFAdmin) { a.MaxTxRate = most })
	if most != 0 && least > most {
		top.fail("min_tx_rate", "%d is over max_tx_rate, %d", least, most)
	}
	c.Admin = func(a *record.VFAdmin) {
		for _, f := range edits {
			f(a)
		}
	}
}

// noteNearMisses warns of keys that are ignored, as CNI requires, but were probably meant for us.
func (c *config) noteNearMisses(top *object) {
	fold := strings.NewReplacer("_", "", "-", "", " ", "")
	meant := map[string]string{"partitionkey": "pkey", "partition": "pkey", "vlanid": "vlan", "device": "deviceID", "pciaddress": "deviceID",
		"pcibusid": "deviceID", "spoofcheck": "spoofchk", "socket": "agentSocket", "masters": "master", "macaddress": "mac", "tos": "trafficClass"}
	// Multus sends both.
	if c.deviceID != "" {
		delete(meant, "pcibusid")
	}
	for _, key := range top.known {
		meant[fold.Replace(strings.ToLower(key))] = key
	}
	for _, key := range slices.Sorted(maps.Keys(top.values)) {
		if ours := meant[fold.Replace(strings.ToLower(key))]; ours != "" && !strings.EqualFold(key, ours) {
			c.warnings = append(c.warnings, fmt.Sprintf("the key %q is ignored; did you mean %q?", key, ours))
		}
	}
}
