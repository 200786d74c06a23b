package claims

import (
	"errors"
	"fmt"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// CheckContainer says why a new container lacks the VFs of the claim that is stored at path.
// The runtime calls it on the host, so it works while the agent is away.
func CheckContainer(path string, pid int) error {
	s, err := read(path)
	if err != nil {
		return err
	}
	container, err := netns.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
	if err != nil {
		return err
	}
	defer container.Close()
	if err := s.checkNamespace(container); err != nil {
		return fmt.Errorf("the container lacks the VFs of claim %v: %w", s, err)
	}
	return nil
}

func (s *stored) checkNamespace(container *netns.NS) error {
	switch {
	case s.isAttached() && container.IsAt(s.Sandbox.Netns):
		return nil
	case container.IsAt("/proc/self/ns/net"):
		return errHostNetwork
	case s.isAttached() && s.Sandbox.exists():
		return errShared(s.Sandbox)
	case s.Problem != "":
		return errors.New(s.Problem)
	}
	return errors.New("the node's agent was not there to attach them; rdma-cm-plugin doctor says more")
}
