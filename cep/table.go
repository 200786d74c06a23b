package cep

import (
	"slices"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// input is anything that can happen to an endpoint.
type input uint8

const (
	msgREQ input = iota
	msgREP
	msgRTU
	msgMRAREQ
	msgMRAREP
	msgMRALAP
	msgREJ
	msgDREQ
	msgDREP
	msgLAP
	msgAPR
	msgSIDRReq
	msgSIDRRep
	// msgCrossedREQ is the other half of a peer-to-peer connect.
	msgCrossedREQ

	callListen
	callRegister
	callConnect
	callQuery
	callAccept
	callEstablish
	callReject
	callMRA
	callHandOff
	callCancel
	callLoadAlternate
	callAnswerAlternate
	callMigrated
	callDisconnect
	callRespond
	callDestroy

	// The agent ends a connection, or a handshake too; the port is being taken away; it is gone.
	callBreak
	callAbort
	callPortClosing
	callPortGone

	timerRetry
	timerExpired

	numInputs
)

func (i input) String() string {
	return [numInputs]string{"REQ", "REP", "RTU", "MRA(REQ)", "MRA(REP)", "MRA(LAP)", "REJ", "DREQ", "DREP",
		"LAP", "APR", "SIDR_REQ", "SIDR_REP", "crossed REQ",
		"listen", "register", "connect", "query", "accept", "establish", "reject", "delay", "hand off", "cancel",
		"load alternate", "answer alternate", "migrated", "disconnect", "respond", "destroy",
		"break", "abort", "port closing", "port gone", "retry timer", "deadline"}[i]
}

// arguments are those of the input being handled. It lives in the
// manager, so that a call through the table allocates nothing.
type arguments struct {
	datagram Datagram
	port     *port
	from     peerAddress
	peer     peerID
	arrival  arrival
	agreed   Agreed

	request    cm.Request
	terms      Terms
	listening  cm.Listening
	rejection  cm.Rejection
	resolution cm.Resolution
	private    []byte
	service    mad.Timeout
	status     mad.APStatus
	outcome    Outcome
}

// An action either returns an error before it changes anything, or succeeds.
type action func(*Manager, *endpoint, *arguments) error

// rule says what some states do with an input: the actions, in order, and the
// other states that they can lead to.
type rule struct {
	in   []cm.State
	on   input
	do   []action
	into []cm.State
}

func states(s ...cm.State) []cm.State { return s }
func do(a ...action) []action         { return a }

// rules is the state machine. Where it has no rule, a message is dropped and
// counted, and a call fails with cm.ErrState.
func rules() []rule {
	var (
		idle        = states(cm.Idle)
		timeWait    = states(cm.TimeWait)
		listening   = states(cm.Listen, cm.Registered)
		awaitREP    = states(cm.REQSent, cm.REPWait)
		decideREP   = states(cm.REPRcvd, cm.MRAREPSent)
		decideREQ   = states(cm.REQRcvd, cm.MRAREQSent)
		awaitRTU    = states(cm.REPSent, cm.MRAREPRcvd)
		up          = states(cm.Established)
		awaitAPR    = states(cm.LAPSent, cm.MRALAPRcvd)
		decideLAP   = states(cm.LAPRcvd, cm.MRALAPSent)
		connected   = slices.Concat(up, awaitAPR, decideLAP)
		dreqSent    = states(cm.DREQSent)
		oweDREP     = states(cm.DREQRcvd, cm.SimDREQRcvd)
		awaitDREP   = states(cm.DREQSent, cm.SimDREQRcvd)
		querying    = states(cm.SIDRReqSent)
		decideQuery = states(cm.SIDRReqRcvd)
		opening     = slices.Concat(decideREP, awaitRTU)
		closing     = slices.Concat(dreqSent, oweDREP)
	)
	all := []rule{
		// Listening. A request makes a new endpoint in REQ_RCVD or SIDR_REQ_RCVD.
		{idle, callListen, do(startListening), states(cm.Listen)},
		{idle, callRegister, do(startListening), states(cm.Registered)},
		{states(cm.Listen), msgREQ, do(admitRequest), nil},
		{states(cm.Registered), msgSIDRReq, do(admitRequest), nil},
		{idle, msgREQ, do(takeREQ), states(cm.REQRcvd)},
		{idle, msgSIDRReq, do(takeQuery), decideQuery},
		{slices.Concat(decideREQ, decideQuery), callHandOff, do(handOff), nil},
		{listening, callCancel, do(cancelled, stopListening), idle},

		// Active open.
		{idle, callConnect, do(sendREQ), states(cm.REQSent)},
		{awaitREP, msgMRAREQ, do(extendWait), states(cm.REPWait)},
		{awaitREP, msgREP, do(takeREP), states(cm.REPRcvd, cm.Idle)},
		{awaitREP, msgREJ, do(requestRejected), idle},
		{awaitREP, msgCrossedREQ, do(cross), states(cm.REQRcvd)},
		{awaitREP, timerExpired, do(timedOut, withdrawREQ), idle},
		{awaitREP, callCancel, do(cancelled, withdrawREQ), idle},
		{states(cm.REPRcvd), msgREP, do(answerWithMRA), states(cm.MRAREPSent)},
		{states(cm.MRAREPSent), msgREP, do(answerAgain), nil},
		{decideREP, callMRA, do(sendMRA), states(cm.MRAREPSent)},
		{decideREP, callAccept, do(sendRTU), up},
		{decideREP, callReject, do(reject), timeWait},
		{decideREP, callCancel, do(cancelled, refuse), timeWait},

		// Passive open.
		{states(cm.REQRcvd), msgREQ, do(answerWithMRA), states(cm.MRAREQSent)},
		{states(cm.MRAREQSent), msgREQ, do(answerAgain), nil},
		{decideREQ, callMRA, do(sendMRA), states(cm.MRAREQSent)},
		{decideREQ, callAccept, do(sendREP), states(cm.REPSent)},
		{decideREQ, callReject, do(reject), idle},
		{decideREQ, msgREJ, do(requestRejected), idle},
		{awaitRTU, msgREQ, do(repeatREP), nil},
		{awaitRTU, msgMRAREP, do(extendWait), states(cm.MRAREPRcvd)},
		{awaitRTU, msgRTU, do(takeRTU), up},
		{awaitRTU, callEstablish, do(establish), up},
		{awaitRTU, callReject, do(reject), timeWait},
		{awaitRTU, timerExpired, do(timedOut, withdrawREP), timeWait},
		{opening, msgREJ, do(replyRejected), timeWait},

		// Connected, and alternate paths.
		{slices.Concat(connected, dreqSent), msgREP, do(repeatRTU), nil},
		{slices.Concat(decideREP, connected, closing), msgREQ, do(duplicate), nil},
		{slices.Concat(connected, closing, timeWait), msgRTU, do(duplicate), nil},
		{slices.Concat(connected, dreqSent), msgREJ, do(rejectedLate), timeWait},
		{up, callLoadAlternate, do(sendLAP), states(cm.LAPSent)},
		{up, msgLAP, do(takeLAP), states(cm.LAPRcvd)},
		{up, callMigrated, do(migrated), nil},
		{awaitAPR, msgMRALAP, do(extendWait), states(cm.MRALAPRcvd)},
		{awaitAPR, msgAPR, do(takeAPR), up},
		{awaitAPR, timerExpired, do(lapTimedOut), up},
		{states(cm.LAPRcvd), msgLAP, do(answerWithMRA), states(cm.MRALAPSent)},
		{states(cm.MRALAPSent), msgLAP, do(answerAgain), nil},
		{decideLAP, callMRA, do(sendMRA), states(cm.MRALAPSent)},
		{decideLAP, callAnswerAlternate, do(sendAPR), up},

		// Closing.
		{connected, callDisconnect, do(sendDREQ), dreqSent},
		{connected, callBreak, do(broken, disconnectUnasked), dreqSent},
		{slices.Concat(connected, awaitRTU), msgDREQ, do(takeDREQ), states(cm.DREQRcvd)},
		{dreqSent, msgDREQ, do(crossDREQ), states(cm.SimDREQRcvd)},
		{states(cm.DREQRcvd), msgDREQ, do(duplicate), nil},
		{states(cm.SimDREQRcvd, cm.TimeWait), msgDREQ, do(repeatDREP), nil},
		{oweDREP, callDisconnect, do(sendDREP), timeWait},
		{awaitDREP, msgDREP, do(takeDREP), timeWait},
		{awaitDREP, timerExpired, do(timedOut, enterTimeWait), timeWait},
		{timeWait, msgREQ, do(answerLate), nil},
		{timeWait, msgREP, do(answerAgain), nil},
		{timeWait, msgSIDRReq, do(answerLate), nil},
		{timeWait, msgDREP, do(duplicate), nil},
		{timeWait, msgREJ, do(duplicate), nil},
		{timeWait, timerExpired, do(timeWaitOver), idle},

		// Datagram service resolution.
		{idle, callQuery, do(sendQuery), querying},
		{querying, msgSIDRRep, do(takeResolution), idle},
		{querying, timerExpired, do(timedOut, forget), idle},
		{querying, callCancel, do(cancelled, forget), idle},
		{decideQuery, msgSIDRReq, do(duplicate), nil},
		{decideQuery, callRespond, do(resolve), idle},

		{slices.Concat(awaitREP, awaitRTU, awaitAPR, awaitDREP, querying), timerRetry, do(retry), nil},

		// Destroy: by now the endpoint has no owner, so IDLE frees it.
		{idle, callDestroy, do(release), nil},
		{listening, callDestroy, do(stopListening), idle},
		{awaitREP, callDestroy, do(withdrawREQ), idle},
		{decideREQ, callDestroy, do(refuse), idle},
		{opening, callDestroy, do(refuse), timeWait},
		{connected, callDestroy, do(disconnectUnasked), dreqSent},
		{oweDREP, callDestroy, do(acknowledge), timeWait},
		{slices.Concat(dreqSent, timeWait), callDestroy, nil, nil},
		{querying, callDestroy, do(forget), idle},
		{decideQuery, callDestroy, do(refuseQuery), idle},

		// Abort: the peer is told as if the consumer had given up.
		{connected, callAbort, do(broken, disconnectUnasked), dreqSent},
		{awaitREP, callAbort, do(broken, withdrawREQ), idle},
		{decideREQ, callAbort, do(broken, refuse), idle},
		{opening, callAbort, do(broken, refuse), timeWait},
		{querying, callAbort, do(broken, forget), idle},
		{decideQuery, callAbort, do(broken, refuseQuery), idle},

		// While a port closes, connections get their DREQ retried.
		{connected, callPortClosing, do(portGone, disconnectUnasked), dreqSent},
		{dreqSent, callPortClosing, nil, nil},
		{connected, callPortGone, do(portGone, lastDREQ, release), idle},
		{dreqSent, callPortGone, do(portGone, release), idle},
	}
	for _, loss := range []input{callPortClosing, callPortGone} {
		all = append(all, []rule{
			{listening, loss, do(portGone, stopListening), idle},
			{awaitREP, loss, do(portGone, withdrawREQ), idle},
			{decideREQ, loss, do(portGone, refuse), idle},
			{opening, loss, do(portGone, refuse, release), idle},
			{oweDREP, loss, do(portGone, acknowledge, release), idle},
			{timeWait, loss, do(release), idle},
			{querying, loss, do(portGone, forget), idle},
			{decideQuery, loss, do(portGone, refuseQuery), idle},
		}...)
	}
	return all
}

var table [cm.NumStates][numInputs]*rule

// Actions step other endpoints, so the table cannot be a plain initialiser.
func init() {
	for _, r := range rules() {
		for _, s := range r.in {
			table[s][r.on] = &r
		}
	}
}

// step applies one input to one endpoint.
func (m *Manager) step(e *endpoint, on input) error {
	r := table[e.state][on]
	if r == nil {
		if on < callListen {
			m.in.port.counters.Drops[DropUnexpected]++
			return nil
		}
		return cm.ErrState.With("cannot %v in %v", on, e.state)
	}
	m.markChanged(e)
	for _, act := range r.do {
		if err := act(m, e, &m.in); err != nil {
			return err
		}
	}
	return nil
}

// force applies an input that has no caller to refuse: a message, a timer, or
// the agent's own doing. Their actions never fail.
func (m *Manager) force(e *endpoint, on input) { _ = m.step(e, on) }
