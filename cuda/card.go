package cuda

import (
	"fmt"
	"runtime"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/shunt/shunt/cuda/internal/driver"
	"github.com/shunt/shunt/cuda/internal/nvrtc"
)

// LeastCapability is the compute capability, as 10 * major + minor, of the oldest cards that the kernels run on.
const LeastCapability = 80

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
	cards        memo[int, *card]
	hostCompiler = sync.OnceValues(func() (*compiler, error) {
		d, err := driver.Load()
		if err != nil {
			return nil, err
		}
		library, err := nvrtc.Find(d.Version / 1000)
		if err != nil {
			return nil, err
		}
		return newCompiler(library, cacheFolder()), nil
	})
)

// Count returns the number of GPUs that this process may use, or why it can use none.
func Count() (int, error) {
	d, err := driver.Load()
	if err != nil {
		return 0, fmt.Errorf("the CUDA driver does not start: %w", err)
	}
	return d.Devices, nil
}

func openCard(ordinal int) (*card, error) {
	return cards.get(ordinal, func() (*card, error) {
		n, err := Count()
		if err != nil {
			return nil, err
		}
		if ordinal < 0 || ordinal >= n {
			return nil, fmt.Errorf("there is no cuda:%d: this process sees %d GPUs, numbered from 0", ordinal, n)
		}
		d, _ := driver.Load() // Count has loaded it
		c := &card{ordinal: ordinal, driverVersion: d.Version}
		if c.compiler, err = hostCompiler(); err != nil {
			return nil, err
		}
		if c.Context, err = d.Open(ordinal); err != nil {
			return nil, fmt.Errorf("%s: %w", c.device(), err)
		}
		if c.Capability < LeastCapability {
			return nil, fmt.Errorf("%s (%s) is sm_%d, and shunt needs the BF16 tensor cores of sm_%d or newer", c.device(), c.Name, c.Capability, LeastCapability)
		}
		return c, nil
	})
}

func (c *card) device() string { return fmt.Sprintf("cuda:%d", c.ordinal) }

func (c *card) target(o Options) target {
	const earlyLaunchInGraphs = 12030
	return target{
		multiprocessors: c.Multiprocessors, deterministic: o.Deterministic, portable: o.Portable,
		hopper:      c.Capability == 90 && !o.Portable,
		earlyLaunch: c.Capability >= 90 && c.driverVersion >= earlyLaunchInGraphs,
	}
}

func (c *card) architecture() string {
	if c.Capability == 90 {
		return "sm_90a"
	}
	return fmt.Sprintf("sm_%d", c.Capability)
}

func (c *card) load(k kernel) (*driver.Kernel, error) {
	return c.kernels.get(k, func() (*driver.Kernel, error) {
		cubin, err := c.compiler.cubin(k, c.architecture())
		if err != nil {
			return nil, err
		}
		loaded, err := c.Load(cubin, k.name, k.shared)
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
			_, err := c.compiler.cubin(k, c.architecture())
			return err
		})
	}
	return tasks.Wait()
}
