package cmservice

import (
	"fmt"
	"maps"
	"slices"
	"sync"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
)

// unserved is what the records call for and the agent cannot serve. It is safe for concurrent use.
type unserved struct {
	mu          sync.Mutex
	attachments map[record.Key]unservedAttachment
	// unreadable says why some records cannot be read, or is nil.
	unreadable error
}

type unservedAttachment struct {
	*record.Attachment
	why error
}

// note logs only what is new, since each sweep tries again.
func (u *unserved) note(attachments []*record.Attachment, why error, log *zap.Logger) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.attachments == nil {
		u.attachments = map[record.Key]unservedAttachment{}
	}
	for _, at := range attachments {
		if _, known := u.attachments[at.Key]; !known {
			log.Error("cannot serve an attachment yet; its state is kept", zap.String("pod", at.Owner()), zap.Error(why))
		}
		u.attachments[at.Key] = unservedAttachment{at, why}
	}
}

// keepOnly forgets the attachments that are not among some.
func (u *unserved) keepOnly(keys []record.Key) {
	u.mu.Lock()
	defer u.mu.Unlock()
	maps.DeleteFunc(u.attachments, func(k record.Key, _ unservedAttachment) bool { return !slices.Contains(keys, k) })
}

func (u *unserved) setUnreadable(err error, log *zap.Logger) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if err != nil && u.unreadable == nil {
		log.Error("some attachments cannot be served; their state is kept", zap.Error(err))
	}
	u.unreadable = err
}

// find is nil unless such an attachment is unserved.
func (u *unserved) find(matches func(*record.Attachment) bool) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, at := range u.attachments {
		if matches(at.Attachment) {
			return at.why
		}
	}
	return nil
}

func (u *unserved) namespaces() (all []netns.ID) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, at := range u.attachments {
		all = append(all, at.NetnsID)
	}
	return all
}

// problems is sorted.
func (u *unserved) problems() (all []string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, at := range u.attachments {
		all = append(all, fmt.Sprintf("pod %s, %s: %v", at.Owner(), at.IfName, at.why))
	}
	slices.Sort(all)
	if u.unreadable != nil {
		all = append(all, u.unreadable.Error())
	}
	return all
}
