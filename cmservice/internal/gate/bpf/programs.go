package bpf

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/sysfs"
)

// programNames is in the order of attaching. The first check comes before the second, which would kill what that refuses.
var programNames = []string{GateProgForgetNamespace, GateProgFollowNamespace, GateProgForgetQp, GateProgRefuse,
	GateProgVerifyQp, GateProgVerifyAh, GateProgVerifyDevx, GateProgCountGroup, GateProgTellKernelQp}

// Programs are attached to the kernel for as long as they are open or pinned.
type Programs struct {
	links map[string]link.Link
	// verifiers are those of the second check.
	verifiers []*ebpf.Program
}

// Install has this release's programs attached and pinned. It uses the maps that it is given, or with nil makes
// new ones. Another release's programs are detached only afterwards, so there is no moment without any.
func Install(pins Pins, maps *Maps) (*Maps, *Programs, error) {
	if err := errors.Join(pins.CheckVersion(), pins.checkFileSystem()); err != nil {
		return maps, nil, err
	}
	if maps != nil {
		programs, err := install(pins, maps)
		return maps, programs, err
	}
	// Without maps, whatever is pinned is left over from an attempt that was cut short.
	if err := pins.Remove(); err != nil {
		return nil, nil, err
	}
	maps, err := makeMaps(ebpf.NewMap)
	if err != nil {
		return nil, nil, explain(err)
	}
	programs, err := install(pins, maps)
	if err != nil {
		maps.Close()
		return nil, nil, errors.Join(err, pins.Remove())
	}
	return maps, programs, nil
}

func install(pins Pins, maps *Maps) (*Programs, error) {
	p := &Programs{links: map[string]link.Link{}}
	var err error
	if pins.AreWhole() {
		err = p.openPinned(pins)
	} else {
		err = p.attachAndPin(pins, maps)
	}
	if err == nil {
		err = p.openVerifiers()
	}
	if err == nil {
		err = pins.removeOtherLinks()
	}
	if err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (p *Programs) openPinned(pins Pins) error {
	for _, name := range programNames {
		opened, err := link.LoadPinnedLink(filepath.Join(pins.links(), name), nil)
		if err != nil {
			return fmt.Errorf("%w; delete the folder %s to have the gate loaded anew", err, pins.links())
		}
		p.links[name] = opened
	}
	return nil
}

func (p *Programs) attachAndPin(pins Pins, maps *Maps) error {
	if err := p.attach(maps); err != nil {
		return explain(err)
	}
	if !exists(pins.maps()) {
		if err := fillAtomically(pins.maps(), maps.pinIn); err != nil {
			return err
		}
	}
	if err := os.RemoveAll(pins.links()); err != nil {
		return err
	}
	return fillAtomically(pins.links(), p.pinIn)
}

func (p *Programs) attach(maps *Maps) error {
	kernelTypes := btf.NewCache()
	spec := withOneFirstCheck(maps.spec, kernelTypes)
	loaded, err := ebpf.NewCollectionWithOptions(spec, ebpf.CollectionOptions{MapReplacements: maps.byName, Cache: kernelTypes})
	if err != nil {
		return err
	}
	defer loaded.Close()
	for _, name := range programNames {
		attached, err := attachProgram(loaded.Programs[name])
		if err != nil {
			return fmt.Errorf("attaching to %s: %w", spec.Programs[name].AttachTo, err)
		}
		p.links[name] = attached
	}
	return nil
}

func attachProgram(program *ebpf.Program) (link.Link, error) {
	if program.Type() == ebpf.LSM {
		return link.AttachLSM(link.LSMOptions{Program: program})
	}
	return link.AttachTracing(link.TracingOptions{Program: program})
}

func (p *Programs) pinIn(dir string) error {
	for name, attached := range p.links {
		if err := attached.Pin(filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return nil
}

func (p *Programs) openVerifiers() error {
	for _, name := range []string{GateProgVerifyQp, GateProgVerifyAh} {
		info, err := p.links[name].Info()
		if err != nil {
			return err
		}
		program, err := ebpf.NewProgramFromID(info.Program)
		if err != nil {
			return err
		}
		p.verifiers = append(p.verifiers, program)
	}
	return nil
}

// Misses counts the calls that have gone without the second check. The kernel skips a program
// while another run of it, on the same processor, has been preempted.
func (p *Programs) Misses() (total uint64, err error) {
	for _, program := range p.verifiers {
		stats, err := program.Stats()
		if err != nil {
			return 0, err
		}
		total += stats.RecursionMisses
	}
	return total, nil
}

// Close leaves what is pinned attached.
func (p *Programs) Close() {
	// Nothing is written on close.
	for _, attached := range p.links {
		_ = attached.Close()
	}
	for _, program := range p.verifiers {
		_ = program.Close()
	}
}

// Probe says why Install would fail. It attaches the programs for a moment, to maps that have no pod.
func Probe(pins Pins) error {
	if err := errors.Join(pins.CheckVersion(), pins.checkFileSystem()); err != nil {
		return err
	}
	maps, err := makeMaps(ebpf.NewMap)
	if err != nil {
		return explain(err)
	}
	defer maps.Close()
	p := &Programs{links: map[string]link.Link{}}
	defer p.Close()
	if err := p.attach(maps); err != nil {
		return explain(err)
	}
	return nil
}

// explain names what the kernel lacks, where that can be told.
func explain(err error) error {
	switch {
	case !sysfs.Host.HasBTF("vmlinux"):
		return errors.New("the kernel has no BTF; use one that is built with CONFIG_DEBUG_INFO_BTF")
	case !sysfs.Host.Loaded("ib_uverbs"):
		return errors.New("ib_uverbs is not loaded; run modprobe ib_uverbs")
	case errors.Is(err, unix.EPERM):
		return fmt.Errorf("the agent may not load BPF programs; it must be privileged, and the kernel's lockdown below confidentiality: %w", err)
	case !sysfs.Host.HasBTF("ib_core"):
		return fmt.Errorf("the module ib_core has no BTF; use one that is built with CONFIG_DEBUG_INFO_BTF_MODULES, as the distribution's is: %w", err)
	}
	return fmt.Errorf("the kernel lacks what the gate needs, which is Linux 6.1 (6.4 on arm64) with BPF tracing: %w", err)
}
