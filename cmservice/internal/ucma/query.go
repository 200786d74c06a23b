package ucma

import (
	"encoding/binary"
	"math"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// queries answers the commands that change nothing.
type queries struct {
	cm   *cep.Manager
	host Host
	// asking and answer are appendAnswers' own, so that it allocates nothing.
	asking call
	answer Result
}

func (q *queries) query(c *call) unix.Errno {
	i, what := c.id, argsOf[ucmabi.Question](c).Argument
	switch {
	case what > ucmabi.QueryGID:
		return unix.ENOSYS
	case what == ucmabi.QueryPath:
		return q.queryPath(c)
	case c.room < ucmabi.Size[ucmabi.AddrResponse]()-ucmabi.OptionalTail:
		return unix.ENOSPC
	}
	r, d := respond[ucmabi.AddrResponse](c), q.host.Devices().at(i.port)
	var pkey mad.PKey
	if d != nil {
		// Linux reads this from the broadcast address, which only IPoIB's has it in.
		if !d.Ethernet {
			pkey = d.PKey
		}
		r.Adapter.Set(uint64(d.Adapter))
		r.PKey.Set(uint16(pkey))
		r.PortNum, r.DeviceIndex = d.PortNum, d.Index
	}
	src, dst := i.src, i.dst
	if what == ucmabi.QueryGID && src.family != unix.AF_IB {
		local, remote := i.gids(d)
		src, dst = ibAddress(local, pkey, i.service(&src)), ibAddress(remote, pkey, i.service(&dst))
		src.sidMask, dst.sidMask = 0, 0
	}
	r.LocalSize, r.RemoteSize = uint16(sizeOfFamily(src.family)), uint16(sizeOfFamily(dst.family))
	src.put(r.Local[:])
	dst.put(r.Remote[:])
	return 0
}

func (q *queries) queryPath(c *call) unix.Errno {
	i, d := c.id, q.host.Devices().at(c.id.port)
	if c.room < ucmabi.Size[ucmabi.PathsResponse]() {
		return unix.ENOSPC
	}
	r := respond[ucmabi.PathsResponse](c)
	if !i.hasPath() || d == nil {
		return 0
	}
	r.Paths = 1
	record := i.path.Record()
	record.PKey = d.visiblePKey()
	*respond[ucmabi.PathData](c) = ucmabi.PathData{Flags: ucmabi.PrimaryPath, Record: record.Bytes()}
	return 0
}

// queryRoute is the older query, which answers everything at once.
func (q *queries) queryRoute(c *call) unix.Errno {
	i, r := c.id, respond[ucmabi.RouteResponse](c)
	i.src.put(r.Local[:])
	i.dst.put(r.Remote[:])
	d := q.host.Devices().at(i.port)
	if d == nil {
		return 0
	}
	r.Adapter.Set(uint64(d.Adapter))
	r.PortNum, r.DeviceIndex = d.PortNum, d.Index
	r.Path.LocalGID, r.Path.RemoteGID = i.gids(d)
	r.Path.PKey.Set(uint16(d.visiblePKey()))
	if i.hasPath() {
		r.Paths = 1
		setPath(&r.Path, &i.path)
	}
	return 0
}

func setPath(to *ucmabi.UserPath, p *cm.Path) {
	to.RemoteLID.Set(uint16(p.RemoteLID))
	to.LocalLID.Set(uint16(p.LocalLID))
	to.FlowLabel.Set(p.FlowLabel)
	to.Reversible = 1
	to.HopLimit, to.TrafficClass, to.SL = p.HopLimit, p.TrafficClass, p.SL
	to.MTUSelector, to.MTU = mad.SelectorExactly, uint32(p.MTU)
	to.RateSelector, to.Rate = mad.SelectorExactly, p.Rate
	to.PacketLifeSelector, to.PacketLife = mad.SelectorExactly, p.PacketLife
}

// initQPAttr gives the attributes that take the ID's QP to a state.
func (q *queries) initQPAttr(c *call) unix.Errno {
	info, _ := q.cm.Info(c.id.handle) // an ID without an endpoint is idle
	return q.attributesFrom(c, &info)
}

func (q *queries) attributesFrom(c *call, info *cm.Info) unix.Errno {
	i, want := c.id, argsOf[ucmabi.Question](c).Argument
	hasAsked := info.State == cm.REQSent || info.State == cm.REPWait
	hasAgreed := info.State >= cm.REPRcvd && info.State <= cm.MRALAPSent
	r := respond[ucmabi.QPAttributes](c)
	r.Mask, r.State = ucmabi.MaskState, want
	switch {
	case want > ucmabi.StateError:
		return unix.EINVAL
	case i.handle == 0 || i.qpType == ucmabi.QPUD, want == ucmabi.StateInit && (hasAsked || hasAgreed):
		setForInit(r, i, q.host.Devices().at(i.port), info)
	case want == ucmabi.StateRTR && hasAgreed:
		setForReceiving(r, i, info)
	case want == ucmabi.StateRTS && hasAgreed:
		setForSending(r, i, info)
	default:
		return unix.EINVAL
	}
	if want == ucmabi.StateRTR {
		r.ReceivePSN = i.psn
	}
	return 0
}

func setForInit(r *ucmabi.QPAttributes, i *id, d *Device, info *cm.Info) {
	r.Mask |= ucmabi.MaskPKeyIndex | ucmabi.MaskPort
	r.PKeyIndex, r.PortNum = d.PKeyIndex, d.PortNum
	if i.qpType == ucmabi.QPUD {
		r.Mask |= ucmabi.MaskQKey
		r.QKey = i.effectiveQKey()
		return
	}
	r.Mask |= ucmabi.MaskAccess
	if i.handle != 0 {
		r.Access = uint32(info.Init().Access)
	}
}

func setForReceiving(r *ucmabi.QPAttributes, i *id, info *cm.Info) {
	r.Mask |= ucmabi.MaskAV | ucmabi.MaskPathMTU | ucmabi.MaskRemoteQPN | ucmabi.MaskReceivePSN
	r.Vector, r.MTU, r.RemoteQPN = ucmabi.VectorOf(&info.Primary), uint32(info.Primary.MTU), info.RemoteQPN
	if i.qpType == ucmabi.QPRC || i.qpType == ucmabi.QPXRCTarget {
		r.Mask |= ucmabi.MaskResponder | ucmabi.MaskMinRNRTimer
		r.ResponderResources = info.ResponderResources
	}
}

func setForSending(r *ucmabi.QPAttributes, i *id, info *cm.Info) {
	r.Mask |= ucmabi.MaskSendPSN
	r.SendPSN = info.SendPSN
	if i.qpType == ucmabi.QPRC || i.qpType == ucmabi.QPXRCInitiator {
		r.Mask |= ucmabi.MaskRetryCount | ucmabi.MaskRNRRetry | ucmabi.MaskInitiator
		r.RetryCount, r.RNRRetryCount, r.InitiatorDepth = info.RetryCount, info.RNRRetryCount, info.InitiatorDepth
	}
	if i.qpType == ucmabi.QPUC {
		return
	}
	r.Mask |= ucmabi.MaskTimeout
	r.AckTimeout = info.Primary.AckTimeout
	if i.ackTimeoutSet {
		r.AckTimeout = mad.Timeout(i.ackTimeout)
	}
}

// question is a query that librdmacm makes after an event. A trip to the agent costs
// many system calls' time, so a grant carries the answers.
type question struct {
	cmd      ucmabi.Command
	argument uint32
}

// appendAnswers leaves out the questions that would fail. docs/pod-protocol.md has the form.
func (q *queries) appendAnswers(b []byte, i *id, questions []question) []byte {
	c := &q.asking
	c.id, c.room, c.result = i, math.MaxUint16, &q.answer
	info, _ := q.cm.Info(i.handle) // an ID without an endpoint is idle
	for _, asked := range questions {
		c.result.Reset()
		argsOf[ucmabi.Question](c).Argument = asked.argument
		var errno unix.Errno
		if asked.cmd == ucmabi.InitQPAttr {
			errno = q.attributesFrom(c, &info)
		} else {
			errno = q.query(c)
		}
		if errno != 0 {
			continue
		}
		for _, word := range [...]uint32{uint32(asked.cmd), asked.argument, uint32(len(c.result.Response))} {
			b = binary.LittleEndian.AppendUint32(b, word)
		}
		b = append(b, c.result.Response...)
	}
	return b
}
