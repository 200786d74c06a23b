package ucma

import (
	"math"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// The library queues a command, and tells the program that it has succeeded, if a rule
// from this file says that it will. Each rule must ask at least what its command does.
// BIND and LISTEN have none: a program tells its peer as soon as they return. But see reserve.go.

// span is some bytes of a command's structure.
type span struct{ at, size uintptr }

// between is the condition that a byte of the structure is in a range.
func between(at uintptr, least, most uint8) podqueue.Range {
	return podqueue.Range{At: uint16(headerSize) + uint16(at), Min: least, Max: most}
}

// equals is the conditions that the structure has some bytes at an offset.
func equals(at uintptr, bytes ...byte) (conditions []podqueue.Range) {
	for n, b := range bytes {
		conditions = append(conditions, between(at+uintptr(n), b, b))
	}
	return conditions
}

// has is equals for a field's value.
func has[T any](at uintptr, value T) []podqueue.Range { return equals(at, ucmabi.Bytes(&value)...) }

// hasSize is the conditions that the header gives the structure's size as this.
func hasSize(size int) []podqueue.Range {
	const at = uint16(unsafe.Offsetof(ucmabi.Header{}.Size))
	low, high := uint8(size), uint8(size>>8)
	return []podqueue.Range{{At: at, Min: low, Max: low}, {At: at + 1, Min: high, Max: high}}
}

// hasWordRoom looks only at the low byte of the header's Room.
var hasWordRoom = podqueue.Range{At: uint16(unsafe.Offsetof(ucmabi.Header{}.Room)), Min: uint8(wordRoom), Max: math.MaxUint8}

func rule(cmd ucmabi.Command, flags podqueue.RuleFlags, conditions ...podqueue.Range) []byte {
	return podqueue.AppendRule(nil, uint8(cmd), flags, conditions...)
}

func createRule(space mad.PortSpace) []byte {
	inSpace := has(unsafe.Offsetof(ucmabi.CreateIDArgs{}.Space), space)
	return rule(ucmabi.CreateID, podqueue.NewID.Flags(), append(inSpace, hasWordRoom)...)
}

func destroyRuleFor(class podqueue.Class) []byte {
	return rule(ucmabi.DestroyID, podqueue.Lasting|class.Flags(), hasWordRoom)
}

// byteOptionRule is for an option of one byte, any value of which is taken.
func byteOptionRule(class podqueue.Class, name uint32) []byte {
	var args ucmabi.SetOptionArgs
	conditions := slices.Concat(hasSize(int(unsafe.Sizeof(args))), has(unsafe.Offsetof(args.Level), uint32(ucmabi.LevelID)),
		has(unsafe.Offsetof(args.Name), name), has(unsafe.Offsetof(args.Size), uint32(1)))
	return rule(ucmabi.SetOption, podqueue.KeepsRules|class.Flags(), conditions...)
}

// offerRule is for a command that has a ConnParam at an offset.
func offerRule(cmd ucmabi.Command, at uintptr, privateRoom int) []byte {
	return rule(cmd, 0, between(at+privateSizeAt, 0, uint8(privateRoom)), between(at+validAt, 1, math.MaxUint8))
}

const (
	privateSizeAt  = unsafe.Offsetof(ucmabi.ConnParam{}.PrivateSize)
	validAt        = unsafe.Offsetof(ucmabi.ConnParam{}.Valid)
	connectParamAt = unsafe.Offsetof(ucmabi.ConnectArgs{}.Param)
	acceptParamAt  = unsafe.Offsetof(ucmabi.AcceptArgs{}.Param)
	timeoutAt      = unsafe.Offsetof(ucmabi.Order{}.Argument)
)

var (
	destroyRule    = destroyRuleFor(podqueue.NoClass)
	disconnectRule = rule(ucmabi.Disconnect, podqueue.Lasting)
	tosRule        = byteOptionRule(podqueue.NoClass, ucmabi.OptionTOS)
	ackTimeoutRule = byteOptionRule(podqueue.NoClass, ucmabi.OptionAckTimeout)
	// The timeout must not be zero, so one of its two low bytes must not.
	routeRules = slices.Concat(rule(ucmabi.ResolveRoute, 0, between(timeoutAt, 1, math.MaxUint8)),
		rule(ucmabi.ResolveRoute, 0, between(timeoutAt+1, 1, math.MaxUint8)))
	// Only an address of IP has a rule, so the request has an IP header.
	connectRule = offerRule(ucmabi.Connect, connectParamAt, mad.AttrREQ.PrivateDataSize()-mad.IPHeaderSize)
	replyRule   = offerRule(ucmabi.Accept, acceptParamAt, mad.AttrREP.PrivateDataSize())
	confirmRule = rule(ucmabi.Accept, 0, equals(acceptParamAt+validAt, 0)...)
)

// NewIDRules are those that hold for every new ID. Result.Rule adds to them.
func NewIDRules() []byte {
	return slices.Concat(createRule(mad.SpaceTCP), createRule(mad.SpaceUDP), createRule(mad.SpaceIB), createRule(mad.SpaceIPoIB),
		destroyRuleFor(podqueue.NewID), byteOptionRule(podqueue.NewID, ucmabi.OptionTOS))
}

// addressAt is an address, and where its command has it.
type addressAt struct {
	at uintptr
	*sockaddr
}

// spans leaves out the port, and whatever parseSockaddr ignores.
func (a addressAt) spans() []span {
	var v4 ucmabi.Inet4
	var v6 ucmabi.Inet6
	family := span{a.at, unsafe.Sizeof(v4.Family)}
	switch a.family {
	case unix.AF_INET:
		return []span{family, {a.at + unsafe.Offsetof(v4.IP), unsafe.Sizeof(v4.IP)}}
	case unix.AF_INET6:
		return []span{family, {a.at + unsafe.Offsetof(v6.IfIndex), unsafe.Sizeof(v6.IfIndex)},
			{a.at + unsafe.Offsetof(v6.IP), unsafe.Sizeof(v6.IP)}}
	}
	return []span{family}
}

// allowSameResolve follows a look-up that has started. Until the pod's routes change, so
// will any other of that class between the same addresses, to whichever port. rest must be the same too.
func (c *call) allowSameResolve(cmd ucmabi.Command, class podqueue.Class, src, dst addressAt, rest span) {
	if c.isQueued || class == podqueue.NoClass || src.family == unix.AF_IB || dst.family == unix.AF_IB || src.port != 0 {
		return
	}
	conditions := hasSize(c.size)
	if src.family != 0 {
		conditions = append(conditions, has(src.at+unsafe.Offsetof(ucmabi.Inet4{}.Port), ucmabi.Net16{})...)
	}
	for _, part := range slices.Concat([]span{rest}, src.spans(), dst.spans()) {
		conditions = append(conditions, equals(part.at, c.in[part.at:part.at+part.size]...)...)
	}
	// The library then starts with the destination's last byte, which differs soonest.
	slices.Reverse(conditions)
	c.result.Rule = podqueue.AppendRule(c.result.Rule, uint8(cmd), class.Flags(), conditions...)
}
