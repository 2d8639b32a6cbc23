package family

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/shunt/shunt/models/internal/arch"
)

// ropeSettings is a config's rope_scaling or rope_parameters.
type ropeSettings struct {
	Type                string  `json:"rope_type"`
	OldType             string  `json:"type"`
	Theta               float64 `json:"rope_theta"`
	PartialRotaryFactor float64 `json:"partial_rotary_factor"`
	Factor              float64 `json:"factor"`
	TrainedPositions    float64 `json:"original_max_position_embeddings"`

	// llama3
	LowFreqFactor  float64 `json:"low_freq_factor"`
	HighFreqFactor float64 `json:"high_freq_factor"`

	// yarn
	AttentionFactor float64 `json:"attention_factor"`
	BetaFast        float64 `json:"beta_fast"`
	BetaSlow        float64 `json:"beta_slow"`
	MScale          float64 `json:"mscale"`
	MScaleAllDim    float64 `json:"mscale_all_dim"`
	Truncate        *bool   `json:"truncate"`

	// Some configs have settings for each type of layer.
	Full    *ropeSettings `json:"full_attention"`
	Sliding *ropeSettings `json:"sliding_attention"`
}

// rope returns the settings in force. A rope_scaling that a user has added takes the place of rope_parameters, but for the
// base and the share that is rotated, if it has none. The trained context is the one setting for which the top level comes first.
func (c *config) rope() ropeSettings {
	s := cmp.Or(c.RopeScaling, c.RopeParameters)
	s.Theta = cmp.Or(s.Theta, c.RopeTheta, c.RopeParameters.Theta)
	s.PartialRotaryFactor = cmp.Or(s.PartialRotaryFactor, c.PartialRotaryFactor, c.RopeParameters.PartialRotaryFactor)
	s.TrainedPositions = cmp.Or(c.TrainedPositions, s.TrainedPositions)
	return s
}

// layerRoPE returns the settings of a layer with some window, in a family that has a RoPE for each type of layer.
func (c *config) layerRoPE(window int) (ropeSettings, error) {
	kind, s := fullAttention, c.RopeParameters.Full
	if window > 0 {
		kind, s = slidingAttention, c.RopeParameters.Sliding
	}
	switch {
	case s == nil:
		return ropeSettings{}, fmt.Errorf("rope_parameters.%s is missing", kind)
	case s.PartialRotaryFactor == 0 && cmp.Or(c.PartialRotaryFactor, 1) != 1: // transformers would take it only beside YaRN
		return *s, fmt.Errorf("partial_rotary_factor is %g, and rope_parameters.%s must say whether that holds for it", c.PartialRotaryFactor, kind)
	}
	s.PartialRotaryFactor = cmp.Or(s.PartialRotaryFactor, 1)
	return *s, c.want(map[string]any{"rope_scaling": nil})
}

// rotaryDimsOf returns a share of a head's dimensions, rounded down as in transformers. The margin is for a share that came of a division.
func rotaryDimsOf(headDim int, share float64) int { return int(float64(headDim)*share + 1e-9) }

func (c *config) wantWholeRoPE() error {
	if share := cmp.Or(c.rope().PartialRotaryFactor, 1); share != 1 {
		return fmt.Errorf("partial_rotary_factor is %g, and %s has only 1", share, c.ModelType)
	}
	return nil
}

// setRoPE takes the number of rotary dimensions.
func (m *model) setRoPE(c *config, rotaryDims int) error {
	return m.setRoPEFrom(c, c.rope(), rotaryDims)
}

func (m *model) setRoPEFrom(c *config, s ropeSettings, rotaryDims int) error {
	stretched := min(s.TrainedPositions*s.Factor, maxPositions)
	s.TrainedPositions = cmp.Or(s.TrainedPositions, float64(c.MaxPositions))
	kind := cmp.Or(s.Type, s.OldType, "default")
	switch {
	case s.Full != nil || s.Sliding != nil:
		return errors.New("rope_parameters (or rope_scaling) has settings for each type of layer, and shunt takes one set for all")
	case s.Type == "" && s.OldType == "" && s.Factor != 0 && s.Factor != 1:
		return errors.New("rope_scaling (or rope_parameters) has a factor, and no rope_type")
	case s.Theta <= 1:
		return errors.New("rope_theta is missing, or not above 1; checkpoints older than that setting use 10000")
	}

	// A long context is reached by slowing frequencies by Factor. slowed says how far, from 0 to 1, for each.
	r := arch.RoPE{Amplitude: 1}
	var slowed func(pair int, frequency float64) float64
	switch kind {
	case "default":
		s.Factor, slowed = 1, func(int, float64) float64 { return 0 }
	case "linear":
		slowed = func(int, float64) float64 { return 1 }
	case "llama3":
		if s.LowFreqFactor <= 0 || s.HighFreqFactor <= s.LowFreqFactor {
			return errors.New("rope type llama3 needs 0 < low_freq_factor < high_freq_factor")
		}
		slowed = func(_ int, frequency float64) float64 {
			turns := s.TrainedPositions * frequency / (2 * math.Pi)
			return 1 - ramp(turns, s.LowFreqFactor, s.HighFreqFactor)
		}
	case "yarn":
		low, high := s.yarnRange(rotaryDims)
		// Qwen's way to a longer context is to add YaRN, and leave max_position_embeddings as it is.
		m.MaxPositions = max(m.MaxPositions, int(max(stretched, 0)))
		r.Amplitude, slowed = s.yarnAmplitude(), func(pair int, _ float64) float64 { return ramp(float64(pair), low, high) }
	default:
		return fmt.Errorf("the rope type is %q, and shunt implements default, linear, llama3 and yarn", kind)
	}
	if s.Factor <= 0 {
		return fmt.Errorf("rope type %s needs a positive factor", kind)
	}
	r.MLAGain = s.yarnGain(s.MScaleAllDim) * s.yarnGain(s.MScaleAllDim) // DeepSeek applies it with any type of scaling
	for pair := range rotaryDims / 2 {
		frequency := math.Pow(s.Theta, -2*float64(pair)/float64(rotaryDims))
		share := slowed(pair, frequency)
		r.Frequencies = append(r.Frequencies, float32(frequency*(1-share+share/s.Factor)))
	}
	m.RoPE = r
	return nil
}

// noRoPE returns the RoPE of attention that has no position embedding: all its frequencies are zero.
func noRoPE(rotaryDims int) arch.RoPE {
	return arch.RoPE{Frequencies: make([]float32, rotaryDims/2), Amplitude: 1, MLAGain: 1}
}

func ramp(x, low, high float64) float64 { return min(max((x-low)/(high-low), 0), 1) }

// yarnRange returns the pairs of dimensions that turn BetaFast and BetaSlow times over the trained context.
func (s ropeSettings) yarnRange(rotaryDims int) (low, high float64) {
	pair := func(turns float64) float64 {
		return float64(rotaryDims) * math.Log(s.TrainedPositions/(turns*2*math.Pi)) / (2 * math.Log(s.Theta))
	}
	low, high = pair(cmp.Or(s.BetaFast, 32)), pair(cmp.Or(s.BetaSlow, 1))
	if s.Truncate == nil || *s.Truncate {
		low, high = math.Floor(low), math.Ceil(high)
	}
	low, high = max(low, 0), min(high, float64(rotaryDims-1))
	if low == high {
		high += 0.001
	}
	return low, high
}

func (s ropeSettings) yarnGain(scale float64) float64 {
	return 1 + 0.1*scale*math.Log(max(s.Factor, 1))
}

func (s ropeSettings) yarnAmplitude() float64 {
	if s.MScale != 0 && s.MScaleAllDim != 0 {
		return cmp.Or(s.AttentionFactor, s.yarnGain(s.MScale)/s.yarnGain(s.MScaleAllDim))
	}
	return cmp.Or(s.AttentionFactor, s.yarnGain(1))
}
