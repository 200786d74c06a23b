package kube

import (
	"context"
	"os"
	"slices"
	"strings"

	"tags.cncf.io/container-device-interface/pkg/cdi"
	specs "tags.cncf.io/container-device-interface/specs-go"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

const vfKind, claimKind = "rdma-cm-plugin.io/vf", "rdma-cm-plugin.io/claim"

const deviceDir = "/dev/infiniband/"

var mountOptions = []string{"ro", "nosuid", "nodev", "bind"}

func cdiName(id string) string {
	return strings.Map(func(r rune) rune {
		if r >= '0' && r <= '9' || r >= 'a' && r <= 'z' {
			return r
		}
		return '-'
	}, id)
}

// cdiDevice is the name that the runtime is given.
func cdiDevice(kind, id string) string { return kind + "=" + cdiName(id) }

func specFile(id string) string { return "rdma-cm-plugin-" + cdiName(id) + ".json" }

// openSpecDir only writes, so it does not watch the folder.
func openSpecDir(dir string) (*cdi.Cache, error) {
	return cdi.NewCache(cdi.WithSpecDirs(dir), cdi.WithAutoRefresh(false))
}

func (s *Services) writeSpec(kind, id string, edits specs.ContainerEdits) error {
	// The version is an early one, so that older runtimes read it too.
	spec := &specs.Spec{Version: "0.5.0", Kind: kind, Devices: []specs.Device{{Name: cdiName(id), ContainerEdits: edits}}}
	return s.specDir.WriteSpec(spec, specFile(id))
}

// writeVFSpec gives a container the preload library and its verbs device. It never
// gets umad or rdma_cm, with which it could go round the agent.
func (s *Services) writeVFSpec(deviceID, verbsNode string) error {
	hook := s.cfg.hookArgs(HookCommand)
	edits := specs.ContainerEdits{Hooks: []*specs.Hook{{HookName: "createContainer", Path: hook[0], Args: hook}},
		Mounts: []*specs.Mount{{HostPath: s.cfg.libDir, ContainerPath: containerDir, Type: "bind", Options: mountOptions}}}
	if verbsNode != "" {
		edits.DeviceNodes = []*specs.DeviceNode{{Path: deviceDir + verbsNode, Permissions: "rw", FileMode: new(os.FileMode(0o666))}}
	}
	return s.writeSpec(vfKind, deviceID, edits)
}

// writeClaimSpec has the runtime refuse a container whose pod lacks the claim's VFs.
func (s *Services) writeClaimSpec(uid nodeapi.UID) error {
	hook := s.cfg.hookArgs(ClaimHookCommand, s.claims.Path(uid))
	return s.writeSpec(claimKind, string(uid), specs.ContainerEdits{Hooks: []*specs.Hook{{HookName: "createRuntime", Path: hook[0], Args: hook}}})
}

func (s *Services) removeClaimSpec(uid nodeapi.UID) error {
	return s.specDir.RemoveSpec(specFile(string(uid)))
}

// served lists the attachments that are complete. A damaged record of one pod must not stop another.
func (s *Services) served() []*record.Record {
	records, _ := s.store.Readable()
	boot := record.BootID()
	return slices.DeleteFunc(records, func(r *record.Record) bool { return !r.Served || r.BootID != boot })
}

// refreshSpec writes a VF's spec for the pod that has it now, or for none.
func (s *Services) refreshSpec(ctx context.Context, deviceID string, served []*record.Record) error {
	for _, r := range served {
		if r.DeviceID != deviceID {
			continue
		}
		// The agent no longer serves a pod that has gone without a DEL.
		if scope, err := s.agent.Attachment(ctx, r.Key); err == nil {
			return s.writeVFSpec(deviceID, scope.VerbsNode)
		}
	}
	return s.writeVFSpec(deviceID, "")
}

// Attached completes a device's CDI spec, now that its RDMA device is final.
func (s *Services) Attached(deviceID, verbsNode string) error {
	if len(s.pools) == 0 {
		return nil
	}
	return s.writeVFSpec(deviceID, verbsNode)
}
