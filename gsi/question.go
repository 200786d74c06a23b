package gsi

import (
	"encoding/binary"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// The question is in a vendor class that only agents claim, under a locally administered OUI.
const (
	questionClass mad.Class = 0x4f
	questionOUI   oui       = 0x02636d
)

// oui says whose a vendor class is.
type oui uint32

// Question asks a port whether it has an agent. An agent takes it and says nothing. Any other port
// answers with an error, as the spec demands and as Linux does for a class that nobody has claimed.
//
// It is a transfer of one RMPP segment. On RoCE with IPv4, Linux matches no answer with its request,
// and of such answers it passes on only those of RMPP.
func Question(tid mad.TID) (msg mad.MAD) {
	const (
		rmppAt, segmentAt, lengthAt, ouiAt = 24, 28, 32, 36
		version, data, activeFirstAndLast  = 1, 1, 7
	)
	msg.SetHeader(mad.Header{BaseVersion: 1, Class: questionClass, Version: mad.VersionPrivate, Method: mad.MethodGet, TID: tid, Attr: mad.AttrClassPortInfo})
	copy(msg[rmppAt:], []byte{version, data, activeFirstAndLast})
	binary.BigEndian.PutUint32(msg[segmentAt:], 1)
	binary.BigEndian.PutUint32(msg[lengthAt:], uint32(len(msg)-ouiAt))
	binary.BigEndian.PutUint32(msg[ouiAt:], uint32(questionOUI))
	return msg
}

// IsQuestion reports a MAD that Question has made.
func IsQuestion(msg *mad.MAD) bool {
	h := msg.Header()
	return h.Class == questionClass && h.Method == mad.MethodGet
}

// IsDenial reports a port's word that it has no agent.
func IsDenial(msg *mad.MAD) bool {
	h := msg.Header()
	return h.Class == questionClass && h.Method == mad.MethodGetResp && h.Status&mad.StatusBusy == 0
}

// Denial answers a Question as a port without an agent does.
func Denial(question *Datagram) Datagram {
	denial, h := *question, question.MAD.Header()
	h.Method, h.Status = mad.MethodGetResp, mad.StatusBadMethodOrAttr
	denial.MAD.SetHeader(h)
	return denial
}
