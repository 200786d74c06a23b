package kernelcm

import (
	"fmt"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// worker is the part of a Driver that only its thread touches.
type worker struct {
	DriverConfig
	epoll int
	// files has one for each keeper; byDescriptor finds them for epoll.
	files        map[Keeper]*keptFile
	byDescriptor map[file]*keptFile
	entries      map[Key]*entry
	// former has the last agent's files, while they are being emptied.
	former []file
	// discarded is a file that no client sees, where IDs go to be destroyed.
	discarded  file
	destroying errgroup.Group
	reports    []Report
}

// keptFile is a file of ours, of which a keeper may have a copy.
type keptFile struct {
	file
	keeper Keeper
	ids    int
	// abandoned means that the keeper's clients are gone.
	abandoned bool
}

// entry is one ID.
type entry struct {
	KeptID
	file *keptFile
	// dial is kept until the REQ is sent.
	dial *Op
}

func (w *worker) watch(operation, fd int) error {
	return unix.EpollCtl(w.epoll, operation, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)})
}

func (w *worker) report(r Report) { w.reports = append(w.reports, r) }

func (w *worker) fail(key Key, doing string, err error) {
	w.report(Report{Kind: Failed, Key: key, Err: fmt.Errorf("%s: %w", doing, err)})
}

// fileOf opens a keeper's file if need be, and gives the keeper its copy.
func (w *worker) fileOf(keeper Keeper) (*keptFile, error) {
	if f := w.files[keeper]; f != nil {
		f.abandoned = false
		return f, nil
	}
	opened, err := openFile()
	if err != nil {
		return nil, err
	}
	if err := w.watch(unix.EPOLL_CTL_ADD, int(opened)); err != nil {
		opened.close()
		return nil, err
	}
	if err := giveToKeeper(keeper, opened); err != nil {
		w.report(Report{Kind: Unkept, Keeper: keeper, Err: err})
	}
	f := &keptFile{file: opened, keeper: keeper}
	w.files[keeper], w.byDescriptor[opened] = f, f
	return f, nil
}

func (w *worker) add(id KeptID, f *keptFile) *entry {
	e := &entry{KeptID: id, file: f}
	w.entries[id.Key] = e
	f.ids++
	return e
}

// leave notes that an ID is no longer on a file.
func (w *worker) leave(f *keptFile) {
	f.ids--
	w.closeIfUnused(f)
}

func (w *worker) closeIfUnused(f *keptFile) {
	if f.ids > 0 || !f.abandoned {
		return
	}
	// Closing would not take it out of the set while the keeper's copy exists.
	_ = unix.EpollCtl(w.epoll, unix.EPOLL_CTL_DEL, int(f.file), nil)
	delete(w.files, f.keeper)
	delete(w.byDescriptor, f.file)
	f.close()
}

func (w *worker) move(e *entry, keeper Keeper) error {
	from := e.file
	to, err := w.fileOf(keeper)
	if err != nil || to == from {
		return err
	}
	if err := w.migrate(e.ID, from.file, to); err != nil {
		return err
	}
	e.file = to
	to.ids++
	w.leave(from)
	return nil
}

// migrate moves an ID and its unread events. The kernel wakes nobody for those,
// so epoll is made to look at the file again.
func (w *worker) migrate(id ID, from file, to *keptFile) error {
	if err := to.take(id, from); err != nil {
		return err
	}
	return w.watch(unix.EPOLL_CTL_MOD, int(to.file))
}

// destroy frees a listener's port at once, as the pod may want it again. Any other
// ID may take long, and so goes to another thread. It first leaves its file, whose
// events only this thread may take away; see nextEvent.
func (w *worker) destroy(e *entry) {
	delete(w.entries, e.Key)
	defer w.leave(e.file)
	if e.Role != Connection || w.discarded.take(e.ID, e.file.file) != nil {
		e.file.destroy(e.ID)
		return
	}
	w.destroying.Go(func() error {
		w.discarded.destroy(e.ID)
		return nil
	})
}
