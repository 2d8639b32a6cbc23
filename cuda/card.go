package cuda

import (
	"fmt"
	"runtime"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/shunt/shunt/cuda/internal/driver"
	"github.com/shunt/shunt/cuda/internal/nvrtc"
)

// card is what the back ends on one GPU share: its context and its loaded kernels.
type card struct {
	*driver.Context
	ordinal       int
	driverVersion int
	compiler      *compiler
	kernels       memo[kernel, *driver.Kernel]
}

// memo computes each key's value once, however many goroutines ask.
type memo[K comparable, V any] struct{ entries sync.Map }

func (m *memo[K, V]) get(key K, compute func() (V, error)) (V, error) {
	entry, ok := m.entries.Load(key)
	if !ok {
		entry, _ = m.entries.LoadOrStore(key, sync.OnceValues(compute))
	}
	return entry.(func() (V, error))()
}

var (
	cards     memo[int, *card]     // by ordinal
	compilers memo[int, *compiler] // by capability
)

func loadDriver() (driver.Driver, error) {
	d, err := driver.Load()
	if err != nil {
		return driver.Driver{}, fmt.Errorf("the CUDA driver does not start: %w", err)
	}
	return d, nil
}

// Count returns the number of GPUs that this process may use, or why it can use none.
func Count() (int, error) {
	d, err := loadDriver()
	return d.Devices, err
}

// PCIAddress returns a card's, as sysfs writes it. It does not open the card.
func PCIAddress(card int) (string, error) {
	d, err := loadDriver()
	if err != nil {
		return "", err
	}
	return d.PCIAddress(card)
}

func openCard(ordinal int) (*card, error) {
	return cards.get(ordinal, func() (*card, error) {
		d, err := loadDriver()
		if err != nil {
			return nil, err
		}
		if ordinal < 0 || ordinal >= d.Devices {
			return nil, fmt.Errorf("there is no cuda:%d: this process sees %d GPUs, numbered from 0", ordinal, d.Devices)
		}
		c := &card{ordinal: ordinal, driverVersion: d.Version}
		c.Context, err = d.Open(ordinal)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", c.device(), err)
		}
		if c.Capability < LeastCapability {
			return nil, fmt.Errorf("%s (%s) is sm_%d, and shunt needs the BF16 tensor cores of sm_%d or newer", c.device(), c.Name, c.Capability, LeastCapability)
		}
		c.compiler, err = compilers.get(c.Capability, func() (*compiler, error) { return findCompiler(d.Version/1000, c.Capability) })
		if err != nil {
			return nil, err
		}
		return c, nil
	})
}

// findCompiler returns a compiler for cards of a capability, under a driver of a CUDA major.
func findCompiler(driverMajor, capability int) (*compiler, error) {
	library, err := nvrtc.Find(driverMajor, capability)
	if err != nil {
		return nil, err
	}
	return newCompiler(library, cacheFolder()), nil
}

func (c *card) device() string { return fmt.Sprintf("cuda:%d", c.ordinal) }

func (c *card) target(o Options) target {
	return newTarget(c.Capability, c.Multiprocessors, c.driverVersion, o)
}

func (c *card) cubin(k kernel) ([]byte, error) { return c.compiler.cubin(k, c.target(Options{}).sm) }

func (c *card) load(k kernel) (*driver.Kernel, error) {
	return c.kernels.get(k, func() (*driver.Kernel, error) {
		cubin, err := c.cubin(k)
		if err != nil {
			return nil, err
		}
		entry, err := k.entryPoint(cubin)
		if err != nil {
			return nil, err
		}
		if cubin, err = mendStalls(cubin); err != nil {
			return nil, err
		}
		loaded, err := c.Load(cubin, entry, k.shared)
		if err == nil && k.carveout > 0 {
			err = c.PreferCarveout(loaded, k.carveout)
		}
		if err != nil {
			return nil, fmt.Errorf("loading %v: %w", k, err)
		}
		return loaded, nil
	})
}

// compile builds the kernels of some launches on all cores.
func (c *card) compile(launches []launch) error {
	var tasks errgroup.Group
	tasks.SetLimit(runtime.GOMAXPROCS(0))
	for _, k := range distinctKernels(launches) {
		tasks.Go(func() error {
			_, err := c.cubin(k)
			return err
		})
	}
	return tasks.Wait()
}
