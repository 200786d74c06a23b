package cni

import (
	"fmt"
	"os"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func summary(keys, args string) (string, error) {
	c, err := parseConfig([]byte(`{"name": "n", "type": "rdma-cm-plugin", `+keys+"}"), args)
	var admin record.VFAdmin
	if c.Admin != nil {
		c.Admin(&admin)
	}
	return fmt.Sprintf("%v %v %v %v %v %+v %v", c.pkey, c.Device, c.Masters, c.MAC, c.GUID, admin, c.awaitingGUID), err
}

func TestConfigsAsPeopleTypeThem(t *testing.T) {
	const guid = `"guid": "02:00:00:00:00:00:00:07"`
	for clean, typed := range map[string][]string{
		`"pkey": "0x8001"`:           {`"pkey": "0X1"`, `"pkey": 1`, `"pkey": 32769`, `"pKey": " 0x0001 "`},
		`"pkey": "0xffff"`:           {`"pkey": ""`, `"pkey": null`, `"pkey": "0x7FFF"`, `"vfioPciMode": false`, `"logLevel": "verbose"`, `"args": {"cni": {"pkey": "0x6"}}`},
		`"deviceID": "0000:3b:00.4"`: {`"deviceID": "3B:00.4"`, `"deviceID": "0000:00:00.1", "runtimeConfig": {"deviceID": "0000:3b:00.4"}`},
		`"master": ["a", "b"]`:       {`"master": "a, b"`},
		`"mac": "02:00:00:00:00:0a"`: {`"mac": "02-00-00-00-00-0A"`, `"mac": "02:00:00:00:00:01", "runtimeConfig": {"mac": "02:00:00:00:00:0a"}`},
		`"vlan": 7, "trust": "on"`:   {`"vlan": "7", "trust": true, "vlanProto": "802.1Q"`},
		guid: {`"runtimeConfig": {"infinibandGUID": "0200000000000007"}`, `"args": {"cni": {"guid": "0x0200000000000007"}}`,
			`"ibKubernetesEnabled": true, "args": {"cni": {"guid": "0200:0000:0000:0007", "mellanox.infiniband.app": "configured"}}`},
	} {
		for _, keys := range typed {
			harness.Equal(t, keys, harness.Must(summary(keys, ""))(t), harness.Must(summary(clean, ""))(t))
		}
	}
	harness.Equal(t, "the GUID in CNI_ARGS", harness.Must(summary(`"a": 1`, "IgnoreUnknown=1;guid=0200000000000007"))(t), harness.Must(summary(guid, ""))(t))
	harness.Equal(t, "every setting of sriov-cni", harness.Must(summary(`"pkey": 2, "membership": "limited", "vlan": 7, "vlanQoS": 3, "vlanProto": "802.1ad", "spoofchk": "on", "trust": "off",
		"link_state": "disable", "min_tx_rate": 1, "max_tx_rate": 2, "ibKubernetesEnabled": true`, ""))(t),
		"0x0002  []  00:00:00:00:00:00:00:00 {MAC: VLAN:7 QoS:3 VLANProto:34984 SpoofCheck:true Trust:false LinkState:2 MinTxRate:1 MaxTxRate:2} true")
}

func TestErrorsNameTheKey(t *testing.T) {
	for keys, want := range map[string]string{
		`"pkey": "8001"`: `pkey: "8001" is ambiguous`, `"pkey": "0x8000"`: "partition 0", `"pkey": 0`: "pkey:", `"pkey": 65536`: "pkey:", `"pkey": 1.5`: "pkey:",
		`"vlan": 4095`: "vlan:", `"vlanQoS": 1`: "vlanQoS:", `"min_tx_rate": 2, "max_tx_rate": 1`: "min_tx_rate:", `"spoofchk": "maybe"`: "spoofchk:",
		`"mac": "01:00:00:00:00:01"`: "mac:", `"deviceID": "eth0"`: "deviceID:", `"runtimeConfig": {"infinibandGUID": "0"}`: "runtimeConfig.infinibandGUID:",
		`"vfioPciMode": true`: "no QP 1", `"stateDir": "here"`: "stateDir:", `"policy": {"rule": []}`: "policy:", `"bridge": "a", "master": "b"`: "bridge:", `"mtu": []`: "mtu:",
		`"policy": null`: "policy: it is blank", `"policy": {"rules": [{"action": "allow", "peers": null}]}`: "policy: rule 1: peers is blank",
		`"polcy": {"default": "deny"}`: `polcy: this key would be ignored`, `"policies": [{"default": "deny"}]`: "policies:", `"acl": {"rules": []}`: "acl:",
		`"rules": [{"action": "deny"}]`: "rules:", `"default": "deny"`: "default:", `"policy": {}, "Policy": {}`: "second policy",
		`"plugins": [{"type": "rdma-cm-plugin", "pkey": 1}]`: `plugins: a config with a "type"`, `"args": {"cni": {"pkey": "six"}}`: "args.cni.pkey:",
	} {
		harness.Fails(t, harness.Err(summary(keys, "")), want)
	}
	c := harness.Must(parseConfig([]byte(`{"p_key": 1, "partitionKey": 1, "vlanID": 1, "kubeconfig": "x", "cniVersion": "1.0.0"}`), ""))(t)
	harness.Equal(t, "the warnings", len(c.warnings), 3)
	c = harness.Must(parseConfig([]byte(`{"deviceID": "0000:3b:00.4", "pciBusID": "0000:3b:00.4"}`), ""))(t)
	harness.Equal(t, "the warnings for what Multus sends", len(c.warnings), 0)
}

func FuzzConfig(f *testing.F) {
	f.Add(harness.Must(os.ReadFile("../../examples/chained.json"))(f), "guid=0200000000000007;K8S_POD_NAME=a")
	f.Fuzz(func(t *testing.T, stdin []byte, args string) {
		if c, err := parseConfig(stdin, args); c.store == "" || err == nil && c.pkey.Partition() == 0 {
			t.Errorf("%+v", c)
		}
	})
}
