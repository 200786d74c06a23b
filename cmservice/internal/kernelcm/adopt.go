package kernelcm

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
)

// maxWaitingEvents ends the reading of old events, should new requests keep coming.
const maxWaitingEvents = 1 << 20

// adopt moves the last agent's IDs to files of our own, since only a file's
// opener can write to it. Each keeper holds both files until the old one is empty.
func (w *worker) adopt(kept []KeptFile) {
	keepers := borrowKeepers(kept)
	messages := map[Keeper]int{}
	var adopted []Report
	for _, k := range kept {
		var former []file
		if socket, found := keepers[k.Keeper]; found {
			former, messages[k.Keeper] = socket.peek()
		}
		w.former = append(w.former, former...)
		for _, id := range k.IDs {
			e, err := w.takeBack(k.Keeper, id, former)
			if err != nil {
				w.fail(id.Key, "taking it back", err)
				continue
			}
			adopted = append(adopted, Report{Kind: Adopted, Key: id.Key, Progress: e.progress(), Local: e.listensOn()})
		}
	}
	// Any event up to now is read after the progress, and reported before it.
	w.readEvents(maxWaitingEvents, false)
	w.reports = append(w.reports, adopted...)

	for keeper, socket := range keepers {
		socket.discard(messages[keeper])
		_ = unix.Close(int(socket))
	}
	// This destroys the IDs that the journal had not yet heard of, which can take long.
	for _, f := range w.former {
		w.destroying.Go(func() error {
			f.close()
			return nil
		})
	}
	w.former = nil
}

func (w *worker) takeBack(keeper Keeper, id KeptID, former []file) (*entry, error) {
	if len(former) == 0 {
		return nil, ErrNotKept
	}
	f, err := w.fileOf(keeper)
	if err != nil {
		return nil, err
	}
	for _, from := range former {
		if w.migrate(id.ID, from, f) == nil {
			return w.add(id, f), nil
		}
	}
	return nil, ErrNotKept
}

// listensOn is zero but for a listener that hears one address.
func (e *entry) listensOn() (address netip.AddrPort) {
	if e.Role != Listener {
		return address
	}
	queried, err := e.file.route(e.ID)
	if err != nil || addrPortOf(&queried.Local).Addr().IsUnspecified() {
		return address
	}
	return addrPortOf(&queried.Local)
}

// progress stands in for an event that the last agent read, and died before storing.
func (e *entry) progress() Progress {
	if e.Role != Connection || e.Datagram {
		return NotAsked
	}
	toReceive, err := e.file.attributes(e.ID, ucmabi.StateRTR)
	switch {
	case err == nil && toReceive.Mask&ucmabi.MaskAV != 0:
		return Agreeing
	case err == nil:
		return NotAsked
	}
	if _, err := e.file.attributes(e.ID, ucmabi.StateInit); err == nil {
		return Asking
	}
	return Over
}
