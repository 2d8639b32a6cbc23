package models

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// cacheScale is what a block's keys and values are divided by in an FP8 cache. Both are powers of two, or 0 for none, so the
// softmax's scale and the output projection undo them exactly.
type cacheScale struct{ keys, values float32 }

// scaledBlock declares a block that takes a checkpoint's k_scale and v_scale.
type scaledBlock struct {
	cache  int
	out    linear
	latent bool // one row is both key and value

	// Where no operation takes the factors, these weights do as they load: each is the last to multiply its side.
	keyGains, valueGains []*weight
}

func (s scope) scalesCache(b scaledBlock) { s.model.needs.scaled = append(s.model.needs.scaled, b) }

// readCacheScales returns them by cache. A BF16 cache needs none.
func (m *Model) readCacheScales(c *weights.Checkpoint) (map[int]cacheScale, error) {
	if m.formats.cache == ops.BF16 {
		return nil, nil
	}
	scales, l := map[int]cacheScale{}, m.newLoader(c)
	for _, name := range c.Names() {
		kind := name[strings.LastIndexByte(name, '.')+1:]
		if kind != "k_scale" && kind != "v_scale" && kind != "kv_scale" {
			continue
		}
		scale, err := largestScale(c, name)
		if err != nil {
			return nil, err
		}
		i := slices.IndexFunc(m.needs.scaled, func(b scaledBlock) bool {
			out := l.parts(b.out.weight)[0].Module
			rest, within := strings.CutPrefix(name, out[:strings.LastIndexByte(out, '.')+1])
			return within && m.holds(b.out.weight) && !strings.HasPrefix(rest, "index")
		})
		if i < 0 {
			if (scale < 1.0/448 || scale > 1) && !m.isExtra(c, name) {
				return nil, fmt.Errorf("tensor %s is %g, so those keys or values do not fit in FP8 without a scale, "+
					"and shunt applies none there: keep the KV cache in BF16", name, scale)
			}
			continue
		}
		b := m.needs.scaled[i]
		own := scales[b.cache]
		if kind != "v_scale" || b.latent {
			own.keys = max(own.keys, withHeadroom(scale))
		}
		if kind != "k_scale" || b.latent {
			own.values = max(own.values, withHeadroom(scale))
		}
		scales[b.cache] = own
	}
	return scales, nil
}

// largestScale reads a tensor that has one scale, or one for each head.
func largestScale(c *weights.Checkpoint, name string) (float32, error) {
	t, _ := c.Tensor(name)
	scales, err := t.Float32()
	if err != nil {
		return 0, err
	}
	largest := slices.Max(append(scales, 0))
	if !(largest >= 0x1p-32 && largest <= 0x1p32) {
		return 0, fmt.Errorf("tensor %s is %g, which is no scale for an FP8 cache: keep the KV cache in BF16", name, largest)
	}
	return largest, nil
}

// withHeadroom takes a checkpoint's scale, which is the largest key or value seen in calibration over 448. It returns a power of
// two that leaves room for at least twice that. FP8 is a float, so such room costs no precision above its least normal number.
// Tools write 1 where they have calibrated nothing.
func withHeadroom(scale float32) float32 {
	if scale == 1 {
		return 1
	}
	return float32(math.Exp2(math.Ceil(math.Log2(float64(scale))) + 1))
}

// factors returns what keys and values are multiplied by on their way into the cache.
func (s cacheScale) factors() (keys, values float32) {
	return 1 / cmp.Or(s.keys, 1), 1 / cmp.Or(s.values, 1)
}

// weightFactors returns those of the blocks' gains, and of the output projections' biases, which their GEMMs multiply by the
// values' scale too.
func (m *Model) weightFactors() map[*weight]float32 {
	factors := map[*weight]float32{}
	for _, b := range m.needs.scaled {
		keys, values := m.formats.cacheScales[b.cache].factors()
		for _, w := range b.keyGains {
			factors[w] = keys
		}
		for _, w := range b.valueGains {
			factors[w] = values
		}
		if b.out.bias != nil {
			factors[b.out.bias] = values
		}
	}
	return factors
}
