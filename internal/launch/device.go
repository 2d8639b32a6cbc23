package launch

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/shunt/shunt/cpu"
	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/ops"
)

// Device says where to compute. The zero value takes all GPUs, or the CPU if none can be used.
type Device struct {
	Kind  Kind
	Cards []int // of CUDA; empty for all
}

// Kind is a kind of device.
type Kind int

// The kinds.
const (
	Auto Kind = iota
	CPU
	CUDA
)

var kindNames = []string{Auto: "auto", CPU: "cpu", CUDA: "cuda"}

// UnmarshalText reads auto, cpu, cuda, or a list of cards such as cuda:0,1.
func (d *Device) UnmarshalText(text []byte) error {
	name, list, listed := strings.Cut(string(text), ":")
	kind := Kind(slices.Index(kindNames, name))
	if kind < 0 || listed && kind != CUDA {
		return fmt.Errorf("%q is none of auto, cpu, cuda and cuda:0,1", text)
	}
	*d = Device{Kind: kind}
	if !listed {
		return nil
	}
	for number := range strings.SplitSeq(list, ",") {
		card, err := strconv.Atoi(number)
		if err != nil || card < 0 || slices.Contains(d.Cards, card) {
			return fmt.Errorf("%q must list the numbers of cards, each once, as in cuda:0,1", text)
		}
		d.Cards = append(d.Cards, card)
	}
	return nil
}

// MarshalText writes what UnmarshalText reads.
func (d Device) MarshalText() ([]byte, error) {
	if d.Kind < Auto || d.Kind > CUDA {
		return nil, fmt.Errorf("there is no kind of device %d", d.Kind)
	}
	text, separator := []byte(kindNames[d.Kind]), ":"
	for _, card := range d.Cards {
		text, separator = fmt.Append(text, separator, card), ","
	}
	return text, nil
}

// check holds a Device that a program has built to the rules for one that is read.
func (d Device) check() error {
	text, err := d.MarshalText()
	return cmp.Or(err, new(Device).UnmarshalText(text))
}

// rankDevice is what one rank of this node computes on: some CPU threads, or else a card.
type rankDevice struct {
	Card    int
	Threads int
}

func (d rankDevice) onCPU() bool { return d.Threads > 0 }

// cardsOf returns the cards that some ranks use, each once.
func cardsOf(devices []rankDevice) (cards []int) {
	for _, d := range devices {
		if !d.onCPU() && !slices.Contains(cards, d.Card) {
			cards = append(cards, d.Card)
		}
	}
	return cards
}

// assignDevices gives each rank a device. With 0 ranks there is one for each GPU, or one on the CPU. It opens no card.
func (o Options) assignDevices(ranks int) ([]rankDevice, error) {
	if o.Threads > o.threads() {
		o.log().Warn(o.name("Threads")+" is lowered to the cores that this process may use", "asked", o.Threads, "threads", o.threads())
	}
	if o.Device.Kind != CPU {
		devices, err := o.assignGPUs(ranks)
		if err == nil || o.Device.Kind == CUDA {
			o.warnOfSharedCards(devices)
			return devices, err
		}
		o.explainCPU(err)
	}
	return o.assignThreads(ranks), nil
}

func (o Options) warnOfSharedCards(devices []rankDevice) {
	if cards := len(cardsOf(devices)); len(devices) > cards {
		o.log().Warn("ranks share GPUs, which is slower and holds less than one rank on each; lower "+o.name("EPSize")+" unless this is a trial",
			"ranks_on_this_node", len(devices), "gpus", cards)
	}
}

// threads keeps to the cores, or to a container's quota of them. More threads would only poll in each other's way.
func (o Options) threads() int {
	cores := runtime.GOMAXPROCS(0)
	return min(cmp.Or(o.Threads, cores), cores)
}

func (o Options) explainCPU(why error) {
	if inventory, _ := cuda.TakeInventory(); len(inventory.GPUs) > 0 {
		o.log().Warn("using the CPU, since the GPU cannot be used", "gpu", inventory.GPUs[0].Name, "driver", inventory.Driver, "why", why)
	} else {
		o.log().Info("using the CPU, since no GPU was found")
		o.log().Debug("no GPU", "why", why)
	}
}

func (o Options) assignThreads(ranks int) []rankDevice {
	devices := make([]rankDevice, max(ranks, 1))
	for rank := range devices {
		devices[rank].Threads = max(1, share(o.threads(), len(devices), rank))
	}
	return devices
}

// share returns the i-th of some equal parts of a total. The first parts take the remainder.
func share(total, parts, i int) int { return (total + parts - 1 - i) / parts }

// mostRanksOnCard keeps each rank on a hardware queue of its own, of which a card has 32, with some to spare.
const mostRanksOnCard = 16

// assignGPUs is assignDevices for GPUs alone, and logs nothing.
func (o Options) assignGPUs(ranks int) (devices []rankDevice, err error) {
	count, err := cuda.Count()
	if err != nil {
		return nil, err
	} else if count == 0 {
		return nil, errors.New("the driver shows no GPU")
	}
	cards := o.Device.Cards
	if len(cards) == 0 {
		for card := range count {
			cards = append(cards, card)
		}
	}
	if devices, err = o.deal(ranks, cards); err != nil {
		return nil, err
	} else if _, err := cuda.Compiler(cardsOf(devices)...); err != nil {
		return nil, err
	}
	return devices, nil
}

// deal gives the ranks to some cards in turn.
func (o Options) deal(ranks int, cards []int) (devices []rankDevice, err error) {
	if ranks > mostRanksOnCard*len(cards) {
		return nil, fmt.Errorf("%s puts %d ranks on this node, and a GPU takes at most %d", o.name("EPSize"), ranks, mostRanksOnCard)
	}
	for rank := range cmp.Or(ranks, len(cards)) {
		devices = append(devices, rankDevice{Card: cards[rank%len(cards)]})
	}
	return devices, nil
}

// OpenBackends returns a back end in this process for each of some ranks. With 0 ranks there is one for each GPU, or one on the CPU.
func (o Options) OpenBackends(ranks int) ([]ops.Backend, error) {
	devices, err := o.assignDevices(ranks)
	if err != nil {
		return nil, err
	}
	backends, err := o.openAll(devices)
	if err != nil && o.Device.Kind != CUDA {
		o.explainCPU(err)
		return o.openAll(o.assignThreads(ranks))
	}
	return backends, err
}

func (o Options) openAll(devices []rankDevice) (backends []ops.Backend, err error) {
	for _, d := range devices {
		b, err := o.open(d)
		if err != nil {
			return nil, errors.Join(err, ops.CloseAll(backends))
		}
		backends = append(backends, b)
	}
	return backends, nil
}

func (o Options) open(d rankDevice) (ops.Backend, error) {
	if d.onCPU() {
		return cpu.New(cpu.Options{Threads: d.Threads, Deterministic: o.Deterministic}), nil
	}
	return cuda.New(cuda.Options{Device: d.Card, Deterministic: o.Deterministic, Portable: o.PortableKernels})
}

// openCPUBesideGPU returns the rank that holds CPUExperts. One thread is left to the leader and the driver.
func (o Options) openCPUBesideGPU() ops.Backend {
	threads := max(o.threads()-1, 1)
	return cpu.New(cpu.Options{Threads: threads, Dedicated: threads < runtime.GOMAXPROCS(0)})
}

// NeedsProcesses reports whether the options ask for something that goroutines cannot do.
func (o Options) NeedsProcesses() bool {
	return o.Processes || o.Nodes.Count > 1 || o.namesTransport() && o.Transport != "peer"
}

// UsesProcesses reports whether the ranks will be worker processes. Where there is a Program, several GPUs get them
// unasked, since a fault on one GPU poisons its whole process.
func (o Options) UsesProcesses() bool {
	if o.NeedsProcesses() {
		return true
	} else if o.Program == nil || o.Device.Kind == CPU || o.CPUExperts != 0 {
		return false
	}
	devices, _ := o.assignGPUs(o.ranks()) // opening them says why not
	cards := len(cardsOf(devices))
	if cards < 2 {
		return false
	}
	// Ranks in this process give way to the CPU if a card does not open. NVML tells that without a CUDA context.
	inventory, _ := cuda.TakeInventory() // without one, the workers say what is wrong
	return !needsOldGPU(cards, inventory.GPUs)
}

// needsOldGPU reports whether a host has fewer cards that are new enough than are wanted. It only counts, since CUDA and
// NVML may number cards differently.
func needsOldGPU(cards int, gpus []cuda.GPU) bool {
	usable := slices.DeleteFunc(slices.Clone(gpus), func(gpu cuda.GPU) bool { return 0 < gpu.Capability && gpu.Capability < cuda.LeastCapability })
	return len(usable) < min(cards, len(gpus))
}
