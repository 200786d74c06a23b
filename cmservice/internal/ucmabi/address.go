package ucmabi

import "github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"

// IPAddress has room for an Inet4 or an Inet6. It starts with its family.
type IPAddress [28]byte

// AnyAddress has room for an InfiniBand too.
type AnyAddress [128]byte

// Inet4 is struct sockaddr_in.
type Inet4 struct {
	Family uint16
	Port   Net16
	IP     [4]byte
	_      [8]byte
}

// Inet6 is struct sockaddr_in6.
type Inet6 struct {
	Family  uint16
	Port    Net16
	_       Net32
	IP      [16]byte
	IfIndex uint32
}

// InfiniBand is struct sockaddr_ib.
type InfiniBand struct {
	Family               uint16
	PKey                 Net16
	_                    Net32
	GID                  mad.GID
	Service, ServiceMask Net64
	_                    uint64
}
