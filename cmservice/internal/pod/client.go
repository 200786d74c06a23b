package pod

import (
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
)

// client is a session, and what the pod keeps about it whatever its protocol.
type client struct {
	// owner is its name in cep and ucma.
	owner   cep.Owner
	token   podproto.Token
	dialect podproto.Dialect
	process nodeapi.Process
	// session is nil once the client has closed.
	session session.Session
	// conn is a Go client's socket, while it has one. A channel's belongs to its process's queue.
	conn *conn

	// isDirty and isAbsent mean that clientTable.dirty and sessions.absent have it.
	isDirty, isAbsent bool
	// An absent client is next looked for at nextCheck, checkPause after the last time.
	nextCheck  cep.Time
	checkPause time.Duration
}

// clientTable finds a pod's clients.
type clientTable struct {
	byOwner map[cep.Owner]*client
	byToken map[podproto.Token]*client
	// dirty have changed in this turn.
	dirty []*client
	// lastClosed is the last client to lose endpoints by closing, which end after it.
	lastClosed *client
}

func (ct *clientTable) markDirty(owner cep.Owner) {
	if c := ct.byOwner[owner]; c != nil && !c.isDirty {
		c.isDirty = true
		ct.dirty = append(ct.dirty, c)
	}
}

// flushChanged has the sessions that have changed in this turn store that.
func (ct *clientTable) flushChanged() {
	for _, c := range ct.dirty {
		c.isDirty = false
		if c.session != nil {
			c.session.Flush()
		}
	}
	ct.dirty = emptied(ct.dirty)
}

func (ct *clientTable) processOf(owner cep.Owner) nodeapi.Process {
	if c := ct.byOwner[owner]; c != nil {
		return c.process
	}
	if c := ct.lastClosed; c != nil && c.owner == owner {
		return c.process
	}
	return nodeapi.Process{}
}
