package worker

import "time"

// A turn has a fixed cost: the wake-up, the journal's write, and a system call for each
// socket. In a storm the worker would pay that for every message, since it is woken for each.
// So while much is under way it lets its inputs gather before it looks.
//
// That helps only if they keep coming. A program that takes one step at a time would
// just be kept waiting, so the worker tries ever less often while little gathers.

const (
	// leastBacklog is the backlog from which inputs gather. A batch is half the backlog, up to largestBatch.
	leastBacklog, largestBatch = 16, 32
	longestGathering           = 10 * time.Millisecond
	// leastUsefulBatch is more than one step of one connection brings.
	leastUsefulBatch = 4
	// mostPromptTurns bounds the turns between two tries.
	mostPromptTurns = 1024
)

// pace decides when a pod's inputs gather.
type pace struct {
	// inputs counts those of the present turn. hasGathered means that it began late, on purpose.
	inputs      int
	hasGathered bool
	// eachInput is a moving average of the time that one takes.
	eachInput time.Duration
	// promptTurns counts the coming turns that begin at once. backOff is what it is set to after a useless try.
	promptTurns, backOff int
}

// endTurn returns how long the next turn's inputs are to gather.
func (p *pace) endTurn(took time.Duration, backlog int) time.Duration {
	inputs := p.inputs
	p.inputs = 0
	if inputs == 0 {
		return 0
	}
	p.measure(took / time.Duration(inputs))
	if p.hasGathered {
		p.hasGathered = false
		p.judgeBatch(inputs)
	}
	if p.promptTurns > 0 {
		p.promptTurns--
		return 0
	}
	wanted := min(backlog/2, largestBatch) - inputs
	if backlog < leastBacklog || wanted <= 0 {
		return 0
	}
	p.hasGathered = true
	return min(p.eachInput*time.Duration(wanted), longestGathering)
}

func (p *pace) measure(eachInput time.Duration) {
	// A turn that lost its processor must not count for much.
	if p.eachInput > 0 {
		eachInput = min(eachInput, 2*p.eachInput)
	}
	p.eachInput += (eachInput - p.eachInput) / 8
}

func (p *pace) judgeBatch(inputs int) {
	if inputs >= leastUsefulBatch {
		p.backOff = 0
		return
	}
	p.promptTurns = p.backOff
	p.backOff = min(2*p.backOff+1, mostPromptTurns)
}
