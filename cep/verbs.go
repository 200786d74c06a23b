package cep

import (
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// Terms are the agent's part of a verb, which no consumer chooses.
type Terms struct {
	// Version overrides the port's class version for a request.
	Version mad.Version
	// Linux skips the checks that Linux's CM does not make: a local QP may be
	// reused at once, and read depths are taken as given.
	Linux bool
}

func (m *Manager) call(h cm.Handle, on input) error {
	e, err := m.find(h)
	if err != nil {
		return err
	}
	if err := checkDelegated(e, on, &m.in); err != nil {
		return err
	}
	return m.step(e, on)
}

// Create makes an endpoint in IDLE. The owner must not be zero.
func (m *Manager) Create(owner Owner, opts cm.Options) (cm.Handle, error) {
	if err := m.room(); err != nil {
		return 0, err
	}
	e := m.allocate(owner)
	return e.handle(), m.SetOptions(e.handle(), opts)
}

// SetOptions replaces an endpoint's options.
func (m *Manager) SetOptions(h cm.Handle, opts cm.Options) error {
	e, err := m.find(h)
	if err != nil {
		return err
	}
	e.set(timeWaitEvent, opts.TimeWaitEvent)
	e.set(noFailover, opts.NoFailover)
	e.turnaround = 0
	if opts.Turnaround > 0 {
		e.turnaround = mad.TimeoutFor(max(opts.Turnaround, m.cfg.TurnaroundMin))
	}
	m.markChanged(e)
	return nil
}

// OwnerOf returns zero for a stale handle.
func (m *Manager) OwnerOf(h cm.Handle) Owner {
	if e, err := m.find(h); err == nil {
		return e.owner
	}
	return 0
}

// Info reads an endpoint.
func (m *Manager) Info(h cm.Handle) (cm.Info, error) {
	e, err := m.find(h)
	if err != nil {
		return cm.Info{}, err
	}
	return e.info(), nil
}

// State is that of [Manager.Info], at less cost. It is idle for a stale handle.
func (m *Manager) State(h cm.Handle) cm.State {
	e, err := m.find(h)
	if err != nil {
		return cm.Idle
	}
	return e.state
}

// Destroy ends whatever the endpoint is doing. The handle is stale at once; the
// endpoint itself lives on until the protocol is done with it.
func (m *Manager) Destroy(h cm.Handle) error {
	e, err := m.find(h)
	if err != nil {
		return err
	}
	m.destroy(e)
	return nil
}

func (m *Manager) destroy(e *endpoint) {
	if !e.state.Connected() && e.state != cm.DREQSent && e.state != cm.DREQRcvd && e.state != cm.SimDREQRcvd {
		m.end(e, Abandoned, nil)
	}
	m.own(e, 0)
	m.force(e, callDestroy)
}

// Listen listens on a service ID, or registers it for SIDR.
func (m *Manager) Listen(h cm.Handle, l cm.Listening) error {
	m.in.listening = l
	if l.Datagram {
		return m.call(h, callRegister)
	}
	return m.call(h, callListen)
}

// Connect sends a REQ.
func (m *Manager) Connect(h cm.Handle, r cm.Request, t Terms) error {
	m.in.request, m.in.terms = r, t
	return m.call(h, callConnect)
}

// Accept sends a REP on the passive side. On the active side it sends an RTU,
// which takes only the offer's private data.
func (m *Manager) Accept(h cm.Handle, o cm.Offer, t Terms) error {
	m.in.request.Offer, m.in.terms = o, t
	return m.call(h, callAccept)
}

// Establish says that data arrived before the RTU.
func (m *Manager) Establish(h cm.Handle) error { return m.call(h, callEstablish) }

// Reject refuses a REQ or a REP.
func (m *Manager) Reject(h cm.Handle, r cm.Rejection) error {
	m.in.rejection = r
	return m.call(h, callReject)
}

// MRA asks the peer for more time to answer a REQ, REP or LAP.
func (m *Manager) MRA(h cm.Handle, service mad.Timeout, private []byte) error {
	m.in.service, m.in.private = service, private
	return m.call(h, callMRA)
}

// HandOff passes a pending request to the listener of another service ID.
func (m *Manager) HandOff(h cm.Handle, to mad.ServiceID) error {
	m.in.request.ServiceID = to
	return m.call(h, callHandOff)
}

// Cancel stops a connect, a query or a listen.
func (m *Manager) Cancel(h cm.Handle) error { return m.call(h, callCancel) }

// LoadAlternate sends a LAP.
func (m *Manager) LoadAlternate(h cm.Handle, path cm.Path, private []byte) error {
	m.in.request.Alternate, m.in.private = path, private
	return m.call(h, callLoadAlternate)
}

// AnswerAlternate sends an APR.
func (m *Manager) AnswerAlternate(h cm.Handle, status mad.APStatus, private []byte) error {
	m.in.status, m.in.private = status, private
	return m.call(h, callAnswerAlternate)
}

// Migrated makes the alternate path the primary.
func (m *Manager) Migrated(h cm.Handle) error { return m.call(h, callMigrated) }

// Disconnect sends a DREQ or a DREP, as the state calls for.
func (m *Manager) Disconnect(h cm.Handle, private []byte) error {
	m.in.private = private
	return m.call(h, callDisconnect)
}

// Break disconnects over the consumer's head, for the given reason.
func (m *Manager) Break(h cm.Handle, why Outcome) error {
	m.in.outcome = why
	return m.call(h, callBreak)
}

// Abort is Break that also ends a handshake or a query. It leaves alone an
// endpoint that has no peer, or is already closing.
func (m *Manager) Abort(h cm.Handle, why Outcome) error {
	m.in.outcome = why
	return m.call(h, callAbort)
}

// Query sends a SIDR_REQ.
func (m *Manager) Query(h cm.Handle, q cm.Query, t Terms) error {
	m.in.request = cm.Request{ServiceID: q.ServiceID, Path: q.Path, Offer: cm.Offer{PrivateData: q.PrivateData}}
	m.in.terms = t
	return m.call(h, callQuery)
}

// Respond sends a SIDR_REP.
func (m *Manager) Respond(h cm.Handle, r cm.Resolution) error {
	m.in.resolution = r
	return m.call(h, callRespond)
}

// PortOf returns zero for an endpoint that is on no port.
func (m *Manager) PortOf(h cm.Handle) PortID {
	if e, err := m.find(h); err == nil {
		return e.port
	}
	return 0
}
