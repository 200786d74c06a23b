package nodeapi

import (
	"errors"
	"fmt"
	"math/bits"
	"net/netip"
	"path/filepath"
)

// BlockServer is the controller's socket, beside the agent's, on which PUT /v1/block answers a BlockRequest with a CIDR.
func (c Client) BlockServer() Client {
	return Client(filepath.Join(filepath.Dir(string(c)), "blocks.sock"))
}

// BlockRequest asks for the part of a subnet that is this node's alone. Its keys are those of a network's ipam.
type BlockRequest struct {
	Subnet           netip.Prefix `json:"subnet"`
	AddressesPerNode uint32       `json:"addressesPerNode"`
	// Exclude has addresses of the subnet that are in no block.
	Exclude []netip.Prefix `json:"exclude,omitempty"`
}

// The limits of a BlockRequest.
const (
	minBlockSize, maxBlockSize = 4, 65536
	maxExcluded                = 256
)

// BlockBits is the length of a block's prefix.
func (r *BlockRequest) BlockBits() int {
	return r.Subnet.Addr().BitLen() - bits.TrailingZeros32(r.AddressesPerNode)
}

// Check says what is wrong with it.
func (r *BlockRequest) Check() error {
	size := r.AddressesPerNode
	switch {
	case !r.Subnet.IsValid() || r.Subnet.Addr().Is4In6():
		return errors.New("subnet: give a CIDR such as 192.0.2.0/24")
	case r.Subnet != r.Subnet.Masked():
		return fmt.Errorf("subnet: %v has host bits; write %v", r.Subnet, r.Subnet.Masked())
	case size < minBlockSize || size > maxBlockSize || bits.OnesCount32(size) != 1:
		return fmt.Errorf("addressesPerNode is %d: give a power of two from %d to %d", size, minBlockSize, maxBlockSize)
	case r.BlockBits() < r.Subnet.Bits():
		return fmt.Errorf("addressesPerNode is %d, which is more than %v has", size, r.Subnet)
	case len(r.Exclude) > maxExcluded:
		return fmt.Errorf("exclude has %d entries, over the limit of %d", len(r.Exclude), maxExcluded)
	}
	for _, excluded := range r.Exclude {
		if !excluded.Overlaps(r.Subnet) {
			return fmt.Errorf("exclude: %v is outside %v", excluded, r.Subnet)
		}
	}
	return nil
}
