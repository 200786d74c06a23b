package roce

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// The kernel's own packets are decoded in package mad's tests, and the kernel
// checks our ICRC in the lab.

func ends(v6 bool) (from, to netip.AddrPort) {
	if v6 {
		return netip.MustParseAddrPort("[2001:db8::1]:4791"), netip.MustParseAddrPort("[2001:db8::2]:4791")
	}
	return netip.MustParseAddrPort("192.0.2.1:4791"), netip.MustParseAddrPort("192.0.2.2:4791")
}

func TestEveryFlippedBitIsCaught(t *testing.T) {
	for _, v6 := range []bool{false, true} {
		from, to := ends(v6)
		var p Packet
		p.Encode(&mad.MAD{1, 7, 2, 3}, from, to)
		for bit := range 8 * Size {
			damaged := p
			damaged[bit/8] ^= 1 << (bit % 8)
			// Routers may change the fifth byte, so the CRC leaves it out.
			if _, err := Decode(damaged[:], from, to); (err == nil) != (bit/8 == 4) {
				t.Errorf("IPv6 %v, bit %d: %v", v6, bit, err)
			}
		}
		p[bthSize+7] = 2
		binary.LittleEndian.PutUint32(p[icrcOffset:], p.icrc(from, to))
		if _, err := Decode(p[:], from, to); !errors.Is(err, ErrNotQP1) {
			t.Errorf("from QP 2: %v", err)
		}
	}
}

func FuzzDecode(f *testing.F) {
	var p Packet
	from, to := ends(false)
	p.Encode(&mad.MAD{}, from, to)
	f.Add(p[:], false)
	f.Fuzz(func(t *testing.T, b []byte, v6 bool) {
		from, to := ends(v6)
		if msg, err := Decode(b, from, to); err == nil && !bytes.Equal(msg[:], b[madOffset:icrcOffset]) {
			t.Error("the MAD is not the packet's")
		}
		var in mad.MAD
		var p Packet
		copy(in[:], b)
		p.Encode(&in, from, to)
		if out, err := Decode(p[:], from, to); err != nil || *out != in {
			t.Errorf("our own packet: %v", err)
		}
	})
}
