package queued

import "github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma"

// reservation is the ports that a queue's library may bind IDs to without waiting.
type reservation struct {
	*ucma.Reservation
	// isOld means that AgeReservations has seen it.
	isOld bool
}

// reserveLike follows a bind in a burst. Its grant is in Server.grant, and gets the ports.
func (q *queue) reserveLike(bound ucma.IDNumber) {
	s := q.server
	if !q.shared.Recoverable || !s.host.HasPlenty() {
		return
	}
	if q.reserved.Reservation == nil {
		s.reservations++
	}
	q.reserved = reservation{Reservation: s.ids.Reserve(bound, q.reserved.Reservation)}
	s.grant.Answers = q.reserved.AppendTo(s.grant.Answers)
}

func (q *queue) unreserve() {
	if q.reserved.Reservation != nil {
		q.server.ids.Unreserve(q.reserved.Reservation)
		q.server.reservations--
		q.reserved = reservation{}
	}
}

// HasReservations asks for AgeReservations, after well over the 100 ms in which a library uses one.
func (s *Server) HasReservations() bool { return s.reservations > 0 }

// AgeReservations ends those that the last call has seen too.
func (s *Server) AgeReservations() {
	for _, q := range s.queues {
		if q.reserved.isOld {
			q.unreserve()
		} else {
			q.reserved.isOld = q.reserved.Reservation != nil
		}
	}
}
