package claims

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/containernetworking/cni/libcni"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/yamlfile"
)

// Network is one that the administrator offers to claims.
type Network struct {
	Name nodeapi.NetworkName `json:"name"`
	// Namespaces may claim it. "*" is all of them.
	Namespaces []string `json:"namespaces"`
	// Pool has the VFs that may be used for it.
	Pool string `json:"pool"`
	// Config is a CNI config, or a list of them.
	Config json.RawMessage `json:"config"`
}

// ReadNetworks reads a list in YAML or JSON.
func ReadNetworks(path string) (networks []Network, err error) {
	source, err := yamlfile.Read(path)
	if err == nil {
		networks, err = parseNetworks(source)
	}
	if err != nil {
		return nil, fmt.Errorf("claim-networks file %s: %w", path, err)
	}
	return networks, nil
}

func parseNetworks(source []byte) (networks []Network, err error) {
	if err := json.Unmarshal(source, &networks); err != nil {
		return nil, err
	}
	for i, n := range networks {
		if slices.ContainsFunc(networks[:i], func(other Network) bool { return other.Name == n.Name }) {
			return nil, fmt.Errorf("two networks are named %q", n.Name)
		}
		if _, err := pluginsOf(n.Config, ""); err != nil {
			return nil, fmt.Errorf("network %q: %w", n.Name, err)
		}
	}
	return networks, nil
}

func (n *Network) isOfferedTo(namespace string) bool {
	return slices.Contains(n.Namespaces, namespace) || slices.Contains(n.Namespaces, "*")
}

// CheckIPAM fails for an IPAM plugin that would give a claim's address out twice.
func (n *Network) CheckIPAM() error {
	list, err := pluginsOf(n.Config, "")
	if err != nil {
		return err
	}
	if slices.ContainsFunc(list.Plugins, func(p *libcni.PluginConfig) bool { return p.Network.IPAM.Type == "whereabouts" }) {
		return fmt.Errorf("network %s uses whereabouts, which frees every address that is not in a Multus annotation, "+
			"as a claim's is not: give it the ipam type node-blocks", n.Name)
	}
	return nil
}

// pluginsOf makes a list of a config, and names the VF to each plugin, as Multus does.
func pluginsOf(config json.RawMessage, deviceID string) (*libcni.NetworkConfigList, error) {
	var head struct{ CNIVersion, Name, Type string }
	if err := json.Unmarshal(config, &head); err != nil {
		return nil, fmt.Errorf("config: %w", err)
	}
	if head.Type != "" {
		config, _ = json.Marshal(struct {
			CNIVersion string            `json:"cniVersion"`
			Name       string            `json:"name"`
			Plugins    []json.RawMessage `json:"plugins"`
		}{head.CNIVersion, head.Name, []json.RawMessage{config}})
	}
	list, err := libcni.NetworkConfFromBytes(config)
	if err != nil {
		return nil, err
	}
	if len(list.Plugins) == 0 {
		return nil, fmt.Errorf(`config: it has neither "type" nor "plugins"`)
	}
	for i, plugin := range list.Plugins {
		list.Plugins[i], err = libcni.InjectConf(plugin, map[string]any{"deviceID": deviceID, "pciBusID": deviceID})
		if err != nil {
			return nil, err
		}
	}
	return list, nil
}

// interfacePrefix is the config's key of that name.
func interfacePrefix(config json.RawMessage) string {
	var keys struct{ InterfacePrefix string }
	_ = json.Unmarshal(config, &keys) // ADD says what is wrong with it
	return cmp.Or(keys.InterfacePrefix, "rdma")
}
