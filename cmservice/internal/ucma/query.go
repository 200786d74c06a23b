package ucma

import (
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// The arguments of QUERY.
const queryAddr, queryPath, queryGID = 0, 1, 2

// visiblePKey is what the QP uses; on RoCE the partition is the agents' business.
func (d *Device) visiblePKey() mad.PKey {
	if d.Ethernet {
		return mad.DefaultPKey
	}
	return d.PKey
}

func (i *id) hasPath() bool {
	return i.state >= routeResolved && i.state <= disconnected && (i.bound || i.qpType != ucmabi.QPUD)
}

func (s *Space) query(c *call) unix.Errno {
	i, d, what := c.id, s.device(c.id), c.u32(12)
	switch {
	case what > queryGID:
		return unix.ENOSYS
	case what == queryPath:
		return s.queryPath(c)
	case c.out < addrRespSize-optionalTail:
		return unix.ENOSPC
	}
	b, src, dst := c.respond(addrRespSize), i.src, i.dst
	var pkey mad.PKey
	if d != nil {
		// Linux reads this from the broadcast address, which only IPoIB's has it in.
		if !d.Ethernet {
			pkey = d.PKey
		}
		be.PutUint64(b, uint64(d.Adapter))
		b[8] = d.PortNum
		be.PutUint16(b[10:], uint16(pkey))
		le.PutUint32(b[272:], d.Index)
	}
	if what == queryGID && src.family != unix.AF_IB {
		local, remote := i.gids(d)
		src, dst = ibAddress(local, pkey, i.service(&src)), ibAddress(remote, pkey, i.service(&dst))
		src.sidMask, dst.sidMask = 0, 0
	}
	le.PutUint16(b[12:], uint16(sizeOfFamily(src.family)))
	le.PutUint16(b[14:], uint16(sizeOfFamily(dst.family)))
	src.put(b[16:144])
	dst.put(b[144:272])
	return 0
}

func (i *id) gids(d *Device) (local, remote mad.GID) {
	if d != nil && i.path.IsZero() {
		for _, a := range d.Addresses {
			if a.IP == i.src.ip() {
				return a.GID, remote
			}
		}
	}
	return i.path.LocalGID, i.path.RemoteGID
}

func (s *Space) queryPath(c *call) unix.Errno {
	const countSize = 8
	i, d := c.id, s.device(c.id)
	if c.out < countSize {
		return unix.ENOSPC
	}
	if !i.hasPath() || d == nil {
		c.respond(countSize)
		return 0
	}
	r := i.path.Record()
	r.PKey = d.visiblePKey()
	b, record := c.respond(countSize+pathDataSize), r.Bytes()
	le.PutUint32(b, 1)
	le.PutUint32(b[countSize:], ucmabi.PrimaryPath)
	copy(b[countSize+8:], record[:])
	return 0
}

// queryRoute is the older query, which answers everything at once.
func (s *Space) queryRoute(c *call) unix.Errno {
	i, d, b := c.id, s.device(c.id), c.respond(routeRespSize)
	i.src.put(b[136:164])
	i.dst.put(b[164:192])
	if d == nil {
		return 0
	}
	be.PutUint64(b, uint64(d.Adapter))
	b[196] = d.PortNum
	le.PutUint32(b[200:], d.Index)
	r, p := b[8:], &i.path // struct ib_user_path_rec
	local, remote := i.gids(d)
	copy(r, remote[:])
	copy(r[16:], local[:])
	be.PutUint16(r[52:], uint16(d.visiblePKey()))
	if i.hasPath() {
		le.PutUint32(b[192:], 1)
		be.PutUint16(r[32:], uint16(p.RemoteLID))
		be.PutUint16(r[34:], uint16(p.LocalLID))
		be.PutUint32(r[40:], p.FlowLabel)
		le.PutUint32(r[44:], 1)
		le.PutUint32(r[48:], uint32(p.MTU))
		const exactly = mad.SelectorExactly
		copy(r[54:], []byte{p.HopLimit, p.TrafficClass, 0, p.SL, exactly, exactly, byte(p.Rate), exactly, byte(p.PacketLife)})
	}
	return 0
}

// initQPAttr writes struct ib_uverbs_qp_attr.
func (s *Space) initQPAttr(c *call) unix.Errno {
	const (
		atMTU, atQKey, atReceivePSN, atSendPSN, atRemoteQPN, atAccess, atAV = 12, 20, 24, 28, 32, 36, 40
		atPKeyIndex, atInitiator, atResponder, atPort                       = 124, 130, 131, 133
		atTimeout, atRetryCount, atRNRRetry                                 = 134, 135, 136
	)
	i, d, want, b := c.id, s.device(c.id), c.u32(12), c.respond(qpAttrSize)
	info, _ := s.cm.Info(i.handle)
	asked := info.State == cm.REQSent || info.State == cm.REPWait
	agreed := info.State >= cm.REPRcvd && info.State <= cm.MRALAPSent
	mask := uint32(ucmabi.MaskState)
	switch {
	case want > ucmabi.StateError:
		return unix.EINVAL
	case i.handle == 0 || i.qpType == ucmabi.QPUD, want == ucmabi.StateInit && (asked || agreed):
		mask |= ucmabi.MaskPKeyIndex | ucmabi.MaskPort | ucmabi.MaskAccess
		le.PutUint16(b[atPKeyIndex:], d.PKeyIndex)
		b[atPort] = d.PortNum
		if i.qpType == ucmabi.QPUD {
			mask ^= ucmabi.MaskAccess | ucmabi.MaskQKey
			le.PutUint32(b[atQKey:], uint32(i.effectiveQKey()))
		} else if i.handle != 0 {
			le.PutUint32(b[atAccess:], uint32(info.Init().Access))
		}
	case want == ucmabi.StateRTR && agreed:
		mask |= ucmabi.MaskAV | ucmabi.MaskPathMTU | ucmabi.MaskRemoteQPN | ucmabi.MaskReceivePSN
		putAddressVector(b[atAV:], &info.Primary)
		le.PutUint32(b[atMTU:], uint32(info.Primary.MTU))
		le.PutUint32(b[atRemoteQPN:], uint32(info.RemoteQPN))
		if i.qpType == ucmabi.QPRC || i.qpType == ucmabi.QPXRCTarget {
			mask |= ucmabi.MaskResponder | ucmabi.MaskMinRNRTimer
			b[atResponder] = info.ResponderResources
		}
	case want == ucmabi.StateRTS && agreed:
		mask |= ucmabi.MaskSendPSN
		le.PutUint32(b[atSendPSN:], uint32(info.SendPSN))
		if i.qpType == ucmabi.QPRC || i.qpType == ucmabi.QPXRCInitiator {
			mask |= ucmabi.MaskRetryCount | ucmabi.MaskRNRRetry | ucmabi.MaskInitiator
			b[atRetryCount], b[atRNRRetry], b[atInitiator] = info.RetryCount, info.RNRRetryCount, info.InitiatorDepth
		}
		if i.qpType != ucmabi.QPUC {
			mask |= ucmabi.MaskTimeout
			b[atTimeout] = byte(info.Primary.AckTimeout)
			if i.ackTimeoutSet {
				b[atTimeout] = i.ackTimeout
			}
		}
	default:
		return unix.EINVAL
	}
	if want == ucmabi.StateRTR {
		le.PutUint32(b[atReceivePSN:], uint32(i.psn))
	}
	le.PutUint32(b, mask)
	le.PutUint32(b[4:], want)
	return 0
}
