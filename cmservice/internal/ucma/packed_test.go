package ucma

import (
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

func TestPackedIDsComeBackWhole(t *testing.T) {
	const count, peers = 1000, 7
	dice, packed, want := rand.New(rand.NewPCG(1, 1)), newPackedIDs(), map[IDNumber]id{}
	for n := range IDNumber(count) {
		i := id{number: n + 1, handle: 5<<32 | cm.Handle(n+1), uid: ucmabi.UserID(dice.Uint64()), channel: 3, previous: n, next: n + 2, psn: mad.PSN(dice.Uint32()),
			reported: dice.Uint32(), src: sockaddr{port: uint16(n)}, dst: sockaddr{port: 9, scope: uint32(n % peers)}, path: cm.Path{FlowLabel: dice.Uint32(), SL: 2}}
		want[i.number] = i
		packed.add(i)
	}
	if len(packed.commons) != peers || unsafe.Sizeof(packedID{}) != packedSize {
		t.Errorf("%d IDs of %d bytes have %d common parts", count, unsafe.Sizeof(packedID{}), len(packed.commons))
	}
	for number := range IDNumber(count + 1) {
		for other, i := range want {
			if got, _ := packed.get(other); number%100 == 0 && got != i {
				t.Fatalf("got %+v\nwant %+v", got, i)
			}
		}
		if _, ok := want[number]; ok {
			packed.remove(number)
			delete(want, number)
			packed.shrink()
		}
	}
	if size := packed.footprint(); size != 0 {
		t.Errorf("without IDs it holds %d bytes", size)
	}
}
