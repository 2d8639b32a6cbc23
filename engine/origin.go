package engine

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/shunt/shunt/engine/internal/supervisor"
	"github.com/shunt/shunt/engine/internal/tier"
	"github.com/shunt/shunt/internal/modeldir"
)

// origin is what the entries of a cache on disk or from another server were computed by: the model's content, and this program, whose next build may
// round or lay out a cache otherwise. Both are hashed while the model loads.
type origin struct {
	files   *modeldir.Snapshot
	hashing errgroup.Group
	cancel  context.CancelFunc

	model, draftModel string
	program           []byte
}

func readOrigin(ctx context.Context, c Config) (_ *origin, err error) {
	o := &origin{}
	if o.files, err = modeldir.Take(c.Model, !c.RandomWeights); err != nil {
		return nil, err
	}
	ctx, o.cancel = context.WithCancel(ctx)
	o.hashing.Go(func() (err error) {
		o.model, err = o.files.Digest(ctx)
		return err
	})
	if c.DraftModel != "" {
		o.hashing.Go(func() error {
			files, err := modeldir.Take(c.DraftModel, !c.RandomWeights)
			if err == nil {
				o.draftModel, err = files.Digest(ctx)
			}
			return err
		})
	}
	o.hashing.Go(func() (err error) {
		o.program, err = hashProgram()
		return err
	})
	return o, nil
}

func hashProgram() ([]byte, error) {
	path, err := os.Executable()
	if err != nil {
		return nil, err
	}
	if runtime.GOOS == "linux" {
		path = "/proc/self/exe" // the code that runs, even if an upgrade has replaced its file
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	hash := sha256.New()
	_, err = io.Copy(hash, file)
	return hash.Sum(nil), err
}

// identity follows the loading of the model. It adds the settings that change what an entry holds, and how it is rounded.
func (o *origin) identity(c Config, rounding string) (tier.Identity, error) {
	if err := o.hashing.Wait(); err != nil {
		return tier.Identity{}, fmt.Errorf("identifying the model: %w", err)
	}
	text := fmt.Appendf(nil, "%s %x %q %t %#v %s", o.model, o.program, c.Overrides, c.RandomWeights, c.Precision, rounding)
	text = fmt.Appendf(text, " %t %s", c.DraftLayers, o.draftModel) // a drafter's cache lies in the same pages
	return sha256.Sum256(text), o.files.Unchanged()
}

// stop ends the hashing. A nil origin has none.
func (o *origin) stop() {
	if o != nil {
		o.cancel()
		_ = o.hashing.Wait() // identity has told, if anybody asked
	}
}

// arithmeticOf returns the distinct ways in which some ranks round, sorted.
func arithmeticOf(workers *supervisor.WorkerSet) (all []string) {
	for _, m := range workers.Members {
		all = append(all, m.Arithmetic)
	}
	slices.Sort(all)
	return slices.Compact(all)
}

func isSubset(some, all []string) bool {
	return !slices.ContainsFunc(some, func(s string) bool { return !slices.Contains(all, s) })
}
