// Package mad is the wire codec for InfiniBand management datagrams: the
// connection manager's messages (IBA volume 1, chapter 12), the path record,
// and the IP addressing annex. It knows nothing of state, sockets or pods.
package mad

import (
	"encoding/hex"
	"errors"
	"fmt"
	"math/bits"
	"net/netip"
	"strconv"
	"strings"
	"time"
)

type (
	// CommID names one end of a connection to its CM.
	CommID uint32
	// TID is a MAD transaction ID.
	TID uint64
	// QPN is a 24-bit queue pair number.
	QPN uint32
	// PSN is a 24-bit packet sequence number.
	PSN uint32
	// QKey is the key that a datagram QP demands of its senders.
	QKey uint32
	// LID is a port's address in its subnet.
	LID uint16
	// Rate is a static rate, in the spec's encoding.
	Rate uint8
)

// The general services interface lives on QP 1, under a well-known Q_Key.
const (
	GSIQPN  QPN  = 1
	GSIQKey QKey = 0x80010000
)

// Field limits.
const (
	MaxQPN        QPN = 1<<24 - 1
	MaxPSN        PSN = 1<<24 - 1
	PermissiveLID LID = 0xffff
)

func (id CommID) String() string { return fmt.Sprintf("0x%08x", uint32(id)) }

// PKey is a partition key: 15 bits of partition under one of membership.
type PKey uint16

// Partition keys with a meaning of their own.
const (
	DefaultPKey PKey = 0xffff
	FullMember  PKey = 0x8000
)

// Partition drops the membership bit.
func (p PKey) Partition() PKey { return p &^ FullMember }

// Full reports full membership.
func (p PKey) Full() bool { return p&FullMember != 0 }

// Admits reports whether holders of p and q may talk: they share a valid
// partition, and at least one is a full member.
func (p PKey) Admits(q PKey) bool {
	return p.Partition() == q.Partition() && p.Partition() != 0 && (p | q).Full()
}

func (p PKey) String() string { return fmt.Sprintf("0x%04x", uint16(p)) }

// MarshalText gives the form "0x8001".
func (p PKey) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText is ParsePKey.
func (p *PKey) UnmarshalText(b []byte) (err error) {
	*p, err = ParsePKey(string(b))
	return err
}

// UnmarshalJSON takes a string for ParsePKey, or a number. It refuses a number such as
// 8001, whose digits would be another P_Key in hexadecimal.
func (p *PKey) UnmarshalJSON(b []byte) error {
	if s, err := strconv.Unquote(string(b)); err == nil {
		return p.UnmarshalText([]byte(s))
	}
	n, err := strconv.ParseUint(string(b), 10, 16)
	if err != nil {
		return fmt.Errorf("%q is not a P_Key: write 0x0001 to 0xffff", b)
	}
	if n >= 10 && n <= 9999 {
		return fmt.Errorf(`the P_Key %d is ambiguous: write "0x%[1]d" if it is hexadecimal, or "%#[1]x" if not, in quotes`, n)
	}
	return p.UnmarshalText(fmt.Appendf(nil, "%#x", n))
}

// ParsePKey reads a hexadecimal P_Key. It demands the 0x, because tools
// disagree on what "8001" means.
func ParsePKey(s string) (PKey, error) {
	digits, prefixed := strings.CutPrefix(strings.ToLower(strings.TrimSpace(s)), "0x")
	n, err := strconv.ParseUint(digits, 16, 16)
	switch {
	case err != nil:
		return 0, fmt.Errorf("%q is not a P_Key: write 0x0001 to 0xffff", s)
	case !prefixed:
		return 0, fmt.Errorf("%q is ambiguous: write \"0x%s\" if it is hexadecimal", s, digits)
	case PKey(n).Partition() == 0:
		return 0, fmt.Errorf("%q is partition 0, which is invalid: write 0x0001 to 0xffff, but not 0x8000", s)
	}
	return PKey(n), nil
}

// GUID is the EUI-64 of an adapter or port.
type GUID uint64

func (g GUID) String() string {
	parts := make([]string, 8)
	for i := range parts {
		parts[i] = fmt.Sprintf("%02x", byte(g>>(56-8*i)))
	}
	return strings.Join(parts, ":")
}

// MarshalText gives eight colon-separated bytes.
func (g GUID) MarshalText() ([]byte, error) { return []byte(g.String()), nil }

// UnmarshalText is ParseGUID.
func (g *GUID) UnmarshalText(b []byte) (err error) {
	*g, err = ParseGUID(string(b))
	return err
}

// ParseGUID reads 16 hexadecimal digits, with or without 0x, colons or dashes.
func ParseGUID(s string) (GUID, error) {
	digits := strings.TrimPrefix(strings.ToLower(strings.TrimSpace(s)), "0x")
	digits = strings.NewReplacer(":", "", "-", "").Replace(digits)
	if raw, err := hex.DecodeString(digits); err == nil && len(raw) == 8 {
		return GUID(be.Uint64(raw)), nil
	}
	return 0, fmt.Errorf("%q is not a GUID: write eight bytes, such as 02:00:00:00:00:00:00:07", s)
}

// GUIDFromMAC is the modified EUI-64 that RoCE adapters derive from a MAC.
func GUIDFromMAC(mac []byte) GUID {
	if len(mac) != 6 {
		return 0
	}
	return GUID(be.Uint64([]byte{mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]}))
}

// GID is a port's global address. On RoCE it is an IP address.
type GID [16]byte

// GIDFromIP maps an IP address to its RoCE GID.
func GIDFromIP(ip netip.Addr) GID { return ip.As16() }

// IP is the inverse of GIDFromIP.
func (g GID) IP() netip.Addr { return netip.AddrFrom16(g).Unmap() }

// IsZero reports the unspecified GID.
func (g GID) IsZero() bool { return g == GID{} }

func (g GID) String() string { return g.IP().String() }

// MarshalText writes the GID as an IP address.
func (g GID) MarshalText() ([]byte, error) { return []byte(g.String()), nil }

// UnmarshalText reads a GID written as an IP address.
func (g *GID) UnmarshalText(b []byte) error {
	ip, err := netip.ParseAddr(string(b))
	*g = GIDFromIP(ip)
	return err
}

// Timeout is the exponent n of a time of 4.096 µs × 2^n.
type Timeout uint8

// MaxTimeout is the largest exponent that fits the wire's five bits.
const MaxTimeout Timeout = 31

// Duration expands the exponent.
func (t Timeout) Duration() time.Duration { return 4096 << min(t, MaxTimeout) }

// TimeoutFor is the shortest Timeout that lasts at least d.
func TimeoutFor(d time.Duration) Timeout {
	if d <= 4096 {
		return 0
	}
	return min(Timeout(bits.Len64(uint64(d-1)/4096)), MaxTimeout)
}

// MTU is a path MTU, in the spec's encoding.
type MTU uint8

// The MTUs that exist.
const (
	MTU256 MTU = iota + 1
	MTU512
	MTU1024
	MTU2048
	MTU4096
)

// Valid reports whether the encoding names an MTU.
func (m MTU) Valid() bool { return m >= MTU256 && m <= MTU4096 }

// Bytes is the payload size.
func (m MTU) Bytes() int { return 128 << m }

// Transport is a QP's service type.
type Transport uint8

// RC, UC and RD have their wire values. XRC is RC with an extension bit; UD
// never appears in a REQ.
const (
	RC Transport = iota
	UC
	RD
	ReservedTransport
	XRC
	UD
)

func (t Transport) String() string {
	return nameOf(int(t), "transport", "RC", "UC", "RD", "", "XRC", "UD")
}

// Reliable reports whether the transport acknowledges, and so has read depths.
func (t Transport) Reliable() bool { return t == RC || t == XRC }

func nameOf(i int, kind string, names ...string) string {
	if i < len(names) && names[i] != "" {
		return names[i]
	}
	return kind + " " + strconv.Itoa(i)
}

// Errors of Decode.
var (
	ErrSize        = errors.New("mad: a MAD is 256 bytes")
	ErrUnsupported = errors.New("mad: not a CM message")
)
