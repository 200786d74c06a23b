package cmservice

import (
	"math/rand/v2"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ports"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// barePod has no namespace and no sockets.
func barePod(a *agent) *pod {
	p := &pod{agent: a, cm: cep.New(a.cfg.cm, a.rand), sessions: map[cep.Owner]*session{}, byToken: map[podproto.Token]*session{}}
	p.kernel = newKernelCM(p)
	p.ids = ucma.New(ucma.Config{MaxIDs: 16}, p.cm, &ports.Table{}, commandHost{p}, a.rand)
	return p
}

func bareAgent() *agent {
	return &agent{loop: &loop{}, cfg: NewConfig(), rand: rand.NewChaCha8([32]byte{})}
}

func TestRateIsSharedOnlyWithPodsThatHaveClients(t *testing.T) {
	a := bareAgent()
	p, q := barePod(a), barePod(a)
	rates := func() [2]int { return [2]int{p.rate(), q.rate()} }
	first, second, other := &session{pod: p, owner: 1}, &session{pod: p, owner: 2}, &session{pod: q, owner: 1}
	p.addSession(first)
	p.addSession(second)
	Equal(t, "the rates while one pod has clients", rates(), [2]int{500_000, 10_000})
	q.addSession(other)
	first.close()
	Equal(t, "while both have", rates(), [2]int{10_000, 10_000})
	second.close()
	Equal(t, "when the first has none left", rates(), [2]int{10_000, 500_000})
}

// Small helpings for every pod would leave a storm's answers unread behind its requests.
func TestOnlyAPodAtItsRateGetsSmallHelpings(t *testing.T) {
	a := bareAgent()
	a.cfg.podRate = 10_000
	p := barePod(a)
	p.charge(50)
	Equal(t, "the helping within the rate", p.helping(), readSize)
	p.charge(150)
	Equal(t, "the helping at the rate", p.helping(), 200)
}
