package cli

import (
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/shunt/shunt/cpu"
	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/ops"
)

// deviceFlags pick the back ends.
type deviceFlags struct {
	Device          deviceChoice `default:"auto" placeholder:"auto" help:"Where to compute: auto, cpu, cuda, or some cards, as in cuda:0,1."`
	Threads         uint16       `placeholder:"N" help:"CPU threads, of all ranks together. The default is one for each core."`
	Deterministic   bool         `help:"Give a request the same bits however it is batched or placed. The CPU always does."`
	PortableKernels bool         `help:"Keep to the GPU kernels that every card has, even on Hopper."`
}

// deviceChoice is the value of --device.
type deviceChoice struct {
	kind  string // auto, cpu or cuda
	cards []int  // empty for all
}

func (d *deviceChoice) UnmarshalText(text []byte) error {
	kind, list, listed := strings.Cut(string(text), ":")
	if kind != "cuda" && (listed || kind != "auto" && kind != "cpu") {
		return fmt.Errorf("%q is none of auto, cpu, cuda and cuda:0,1", text)
	}
	*d = deviceChoice{kind: kind}
	if !listed {
		return nil
	}
	for number := range strings.SplitSeq(list, ",") {
		card, err := strconv.Atoi(number)
		if err != nil || card < 0 || slices.Contains(d.cards, card) {
			return fmt.Errorf("%q must list the numbers of cards, each once, as in cuda:0,1", text)
		}
		d.cards = append(d.cards, card)
	}
	return nil
}

// open returns a back end for each rank. With 0 ranks it opens one for each GPU, or one on the CPU.
func (f *deviceFlags) open(ranks int, log *slog.Logger) ([]ops.Backend, error) {
	if f.Device.kind != "cpu" {
		backends, err := f.openGPUs(ranks)
		if err == nil || f.Device.kind == "cuda" {
			return backends, err
		}
		if inventory, _ := cuda.TakeInventory(); len(inventory.GPUs) > 0 {
			log.Warn("using the CPU, since the GPU cannot be used", "gpu", inventory.GPUs[0].Name, "driver", inventory.Driver, "why", err)
		} else {
			log.Info("using the CPU, since no GPU was found")
			log.Debug("no GPU", "why", err)
		}
	}
	ranks = max(ranks, 1)
	threads := int(f.Threads)
	if threads == 0 {
		threads = runtime.GOMAXPROCS(0)
	}
	backends := make([]ops.Backend, ranks)
	for rank := range backends {
		backends[rank] = cpu.New(cpu.Options{Threads: max(1, (threads+ranks-1-rank)/ranks)})
	}
	return backends, nil
}

// mostRanksOnCard keeps each rank on a hardware queue of its own, of which a card has 32, with some to spare.
const mostRanksOnCard = 16

// openGPUs deals the ranks out to the cards in turn.
func (f *deviceFlags) openGPUs(ranks int) (backends []ops.Backend, err error) {
	cards := f.Device.cards
	if len(cards) == 0 {
		count, err := cuda.Count()
		if err != nil {
			return nil, err
		}
		for card := range max(count, 1) { // with none, opening the first says so
			cards = append(cards, card)
		}
	}
	if ranks == 0 {
		ranks = len(cards)
	}
	if ranks > mostRanksOnCard*len(cards) {
		return nil, fmt.Errorf("--ep-size is %d, and a GPU takes at most %d ranks", ranks, mostRanksOnCard)
	}
	for rank := range ranks {
		b, err := cuda.New(cuda.Options{Device: cards[rank%len(cards)], Deterministic: f.Deterministic, Portable: f.PortableKernels})
		if err != nil {
			return nil, errors.Join(err, closeAll(backends))
		}
		backends = append(backends, b)
	}
	return backends, nil
}

func closeAll(backends []ops.Backend) (err error) {
	for _, b := range backends {
		err = errors.Join(err, b.Close())
	}
	return err
}
