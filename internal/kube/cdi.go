package kube

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"

	cdi "tags.cncf.io/container-device-interface/specs-go"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
)

const cdiKind = "rdma-cm-plugin.io/vf"

var mountOptions = []string{"ro", "nosuid", "nodev", "bind"}

func cdiName(deviceID string) string {
	return strings.Map(func(r rune) rune {
		if r >= '0' && r <= '9' || r >= 'a' && r <= 'z' {
			return r
		}
		return '-'
	}, deviceID)
}

func (s *Services) specPath(deviceID string) string {
	return filepath.Join(s.cfg.cdiDir, "rdma-cm-plugin-"+cdiName(deviceID)+".json")
}

// writeSpec gives a container the preload library and its verbs device. It never
// gets umad or rdma_cm, with which it could go round the agent.
func (s *Services) writeSpec(deviceID, verbsNode string) error {
	hook := s.cfg.hookArgs()
	edits := cdi.ContainerEdits{Hooks: []*cdi.Hook{{HookName: "createContainer", Path: hook[0], Args: hook}},
		Mounts: []*cdi.Mount{{HostPath: s.cfg.libDir, ContainerPath: containerDir, Type: "bind", Options: mountOptions}}}
	if verbsNode != "" {
		edits.DeviceNodes = []*cdi.DeviceNode{{Path: "/dev/infiniband/" + verbsNode, Permissions: "rw", FileMode: new(os.FileMode(0o666))}}
	}
	b, err := json.Marshal(cdi.Spec{Version: "0.5.0", Kind: cdiKind, Devices: []cdi.Device{{Name: cdiName(deviceID), ContainerEdits: edits}}})
	if err != nil {
		return err
	}
	s.specs.Lock()
	defer s.specs.Unlock()
	return atomicfile.Write(s.specPath(deviceID), b, 0o644)
}

// Attached completes a device's CDI spec, now that its RDMA device is final.
func (s *Services) Attached(deviceID, verbsNode string) error {
	if len(s.pools) == 0 {
		return nil
	}
	return s.writeSpec(deviceID, verbsNode)
}
