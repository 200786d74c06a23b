package kube

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/containerd/nri/pkg/api"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/jobenv"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/ldpreload"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
)

// adjuster gives one new container, through NRI, what it lacks of the preload library, its
// pod's verbs devices and, if asked, NCCL's and UCX's settings.
type adjuster struct {
	*Services
	container  *api.Container
	log        *zap.Logger
	adjustment api.ContainerAdjustment
}

func hasLibraryMount(container *api.Container) bool {
	return slices.ContainsFunc(container.GetMounts(), func(m *api.Mount) bool { return m.GetDestination() == containerDir })
}

func (a *adjuster) adjust(ctx context.Context, attachments []*record.Record, hasClaims bool) error {
	isMounted := hasLibraryMount(a.container)
	if !isMounted {
		a.mountLibrary()
	}
	// Our device plugin gives the variable and the verbs devices too. A claim's CDI spec may have been read before its ADD.
	isComplete := isMounted && !hasClaims
	if !isComplete {
		a.preloadLibrary()
	}
	scopes, err := a.scopesOf(ctx, attachments)
	if err == nil {
		err = a.addVerbsDevices(scopes)
	}
	switch {
	case err != nil && !isComplete && a.cfg.requireInjection:
		return fmt.Errorf("the container would lack its verbs device: %w", err)
	case err != nil:
		a.log.Warn("a container may start without a verbs device or its settings", zap.Error(err))
	case a.cfg.injectEnv:
		a.addSettings(jobenv.For(&nodeapi.Pod{Scopes: scopes}))
	}
	return nil
}

func (s *Services) scopesOf(ctx context.Context, attachments []*record.Record) (scopes []nodeapi.Scope, err error) {
	ask := s.agent.Attachment
	if s.cfg.injectEnv {
		ask = s.agent.AttachmentWithLevel
	}
	for _, r := range attachments {
		scope, err := ask(ctx, r.Key)
		if err != nil {
			return nil, err
		}
		scopes = append(scopes, scope)
	}
	return scopes, nil
}

func (a *adjuster) mountLibrary() {
	a.adjustment.AddMount(&api.Mount{Source: a.cfg.libDir, Destination: containerDir, Type: "bind", Options: mountOptions})
	hook := a.cfg.hookArgs(HookCommand)
	a.adjustment.AddHooks(&api.Hooks{CreateContainer: []*api.Hook{{Path: hook[0], Args: hook}}})
}

func (a *adjuster) preloadLibrary() {
	preload := PreloadPath
	for _, variable := range a.container.GetEnv() {
		if own, ok := strings.CutPrefix(variable, ldpreload.Variable+"="); ok && own != "" {
			preload = own
		}
	}
	if !slices.Contains(ldpreload.Split(preload), PreloadPath) {
		preload = PreloadPath + ":" + preload
	}
	a.adjustment.AddEnv(ldpreload.Variable, preload)
}

// addVerbsDevices goes by the numbers that the devices have now. Another device plugin has named
// them before ADD, whose rebind can change them.
func (a *adjuster) addVerbsDevices(scopes []nodeapi.Scope) error {
	has := map[string]bool{}
	for _, d := range a.container.GetLinux().GetDevices() {
		has[d.GetPath()] = true
	}
	for _, scope := range scopes {
		path := deviceDir + scope.VerbsNode
		if scope.VerbsNode == "" || has[path] {
			continue
		}
		var file unix.Stat_t
		if err := unix.Stat(path, &file); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		a.adjustment.AddDevice(&api.LinuxDevice{Path: path, Type: "c",
			Major: int64(unix.Major(file.Rdev)), Minor: int64(unix.Minor(file.Rdev)), FileMode: api.FileMode(os.FileMode(0o666))})
		has[path] = true
	}
	return nil
}

func (a *adjuster) addSettings(env nodeapi.Env) {
	if len(env.Notes) > 0 {
		a.log.Warn("a container starts without some of NCCL's and UCX's settings", zap.Strings("notes", env.Notes))
	}
	for _, v := range jobenv.Missing(env.Variables, a.container.GetEnv()) {
		a.adjustment.AddEnv(v.Name, v.Value)
	}
}
