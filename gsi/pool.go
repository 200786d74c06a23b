package gsi

import "sync"

// PoolConfig sizes a Pool. It starts with Preallocated datagrams, and grows by
// Increment whenever fewer than LowWater are free, up to Maximum.
type PoolConfig struct{ Preallocated, LowWater, Increment, Maximum int }

// Pool holds the datagrams that wait to be sent. It is safe for concurrent use.
type Pool struct {
	cfg  PoolConfig
	mu   sync.Mutex
	free []*Datagram
	size int
}

// NewPool makes a pool.
func NewPool(cfg PoolConfig) *Pool {
	p := &Pool{cfg: cfg}
	p.grow(cfg.Preallocated)
	return p
}

func (p *Pool) grow(n int) {
	block := make([]Datagram, min(n, p.cfg.Maximum-p.size))
	for i := range block {
		p.free = append(p.free, &block[i])
	}
	p.size += len(block)
}

// Get returns nil when the pool is exhausted. The datagram is not cleared.
func (p *Pool) Get() *Datagram {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.free) <= p.cfg.LowWater {
		p.grow(p.cfg.Increment)
	}
	if len(p.free) == 0 {
		return nil
	}
	d := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	return d
}

// Put takes datagrams back.
func (p *Pool) Put(ds ...*Datagram) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free = append(p.free, ds...)
}

// isScarce reports that over half of the most that the pool may hold is out.
func (p *Pool) isScarce() bool {
	_, inUse := p.Usage()
	return inUse > p.cfg.Maximum/2
}

// Usage reports how many datagrams exist, and how many are out.
func (p *Pool) Usage() (size, inUse int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.size, p.size - len(p.free)
}
