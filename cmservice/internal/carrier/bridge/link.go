package bridge

import (
	"net/netip"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
)

// link is one kernel ID.
type link struct {
	key    kernelcm.Key
	role   kernelcm.Role
	keeper kernelcm.Keeper
	// id is valid once created is set.
	id      kernelcm.ID
	created bool
	// subject is the endpoint's communication ID, the service ID or the group, by role.
	subject uint64

	// address is a listener's, or zero if it hears all. It is not stored, and so not known while isAdopting.
	address    netip.Addr
	isAdopting bool

	// slot is a connection's place in cep.
	slot cep.Slot
	// established means that the kernel need not be told of data before the RTU.
	established bool
	// again means that the last agent may have sent the REP.
	again bool
}

func (l *link) commID() mad.CommID { return mad.CommID(l.subject) }

// peerID stands in for the peer's communication ID, which the kernel does not tell.
func peerID(k kernelcm.Key) mad.CommID { return mad.CommID(k) }

// walk is the stored format. A change to it needs a new journal version.
func (l *link) walk(c *codec.Coder) {
	codec.Int(c, &l.role)
	codec.Int(c, &l.keeper)
	codec.Int(c, &l.id)
	codec.Int(c, &l.subject)
}

// links has the pod's kernel IDs, and the Ops that make and destroy them.
type links struct {
	host Host
	rand cep.Rand
	ops  []kernelcm.Op

	// all has every ID. byID and bySlot find those of connections.
	all    map[kernelcm.Key]*link
	byID   map[mad.CommID]*link
	bySlot map[cep.Slot]*link
	// queries has the SIDR requests that cep has yet to answer, by their peerID.
	queries map[mad.CommID]*link
	// displaced have lost their slot to a new endpoint, and may still have a last message to send.
	displaced []*link
	// files has the keepers that have been given a file.
	files map[kernelcm.Keeper]bool
}

func (t *links) submit(op kernelcm.Op) { t.ops = append(t.ops, op) }

func (t *links) add(role kernelcm.Role, keeper kernelcm.Keeper, subject uint64) *link {
	l := &link{key: kernelcm.Key(t.rand.Uint64() | 1), role: role, keeper: keeper, subject: subject}
	t.all[l.key] = l
	t.noteFile(keeper)
	return l
}

func (t *links) noteFile(keeper kernelcm.Keeper) {
	if !t.files[keeper] {
		t.files[keeper] = true
		t.saveFile(keeper)
	}
}

// release destroys an ID. The kernel then says all that the peer is still owed.
func (t *links) release(l *link) {
	delete(t.all, l.key)
	if l.role == kernelcm.Connection {
		delete(t.byID, l.commID())
		if t.bySlot[l.slot] == l {
			delete(t.bySlot, l.slot)
		}
		delete(t.queries, peerID(l.key))
	}
	if l.created {
		t.host.Store(journal.KernelID, uint64(l.key), nil)
	}
	t.submit(kernelcm.Op{Kind: kernelcm.OpDestroy, Key: l.key})
}

// keepWith has an ID kept by the client that now owns it.
func (t *links) keepWith(l *link, owner cep.Owner) {
	keeper := t.host.KeeperOf(owner)
	if keeper == l.keeper || t.host.Busy() || t.host.HasLeft(owner) {
		return
	}
	l.keeper = keeper
	t.noteFile(keeper)
	t.save(l)
	t.submit(kernelcm.Op{Kind: kernelcm.OpMove, Key: l.key, Keeper: keeper})
}

func (t *links) attach(l *link, snap *cep.Snapshot) {
	l.slot = cep.Slot(snap.Handle)
	if earlier := t.bySlot[l.slot]; earlier != nil {
		t.displaced = append(t.displaced, earlier)
	}
	t.byID[l.commID()], t.bySlot[l.slot] = l, l
}

// admit enters a connection that has its endpoint.
func (t *links) admit(l *link, snap *cep.Snapshot) {
	t.all[l.key] = l
	t.attach(l, snap)
	if snap.Info.State == cm.SIDRReqRcvd {
		t.queries[peerID(l.key)] = l
	}
}

// save waits for the ID: until it exists there is nothing to take back.
func (t *links) save(l *link) {
	if l.created {
		c := codec.Writer(nil)
		l.walk(&c)
		t.host.Store(journal.KernelID, uint64(l.key), c.Buf)
	}
}

func (t *links) saveFile(keeper kernelcm.Keeper) {
	t.host.Store(journal.KernelFile, uint64(keeper), []byte{})
}

func isDatagramSpace(space mad.PortSpace) bool {
	return space == mad.SpaceUDP || space == mad.SpaceIPoIB
}
