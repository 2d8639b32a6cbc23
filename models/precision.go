package models

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// Precision is what a user asks of a model's numbers. The zero value keeps the weights as published, and a BF16 KV cache.
type Precision struct {
	// Quantization is "fp8", "int8" or "int4", which converts unquantised weights while they load. It may instead name the
	// checkpoint's own method, which changes nothing: "awq", "gptq", "moe_wna16" for either, "compressed-tensors", "mxfp4",
	// "auto-round", "modelopt" or "modelopt_fp4".
	Quantization string
	// Cache is "fp8".
	Cache string
}

// ownMethods has the values of Precision.Quantization that convert nothing, with the methods that a checkpoint must then have.
var ownMethods = map[string][]string{
	"awq": {"awq"}, "gptq": {"gptq"}, "moe_wna16": {"awq", "gptq"}, "compressed-tensors": {"compressed-tensors"}, "mxfp4": {"mxfp4"},
	"auto-round": {"auto-round"}, "modelopt": {"modelopt"}, "modelopt_fp4": {"modelopt"},
}

// Converts reports whether Quantization asks for a conversion, and does not only name the checkpoint's own method.
func (p Precision) Converts() bool { return p.Quantization != "" && ownMethods[p.Quantization] == nil }

// formats are those in which a model's numbers are stored and held.
type formats struct {
	scheme     weights.Scheme  // how the checkpoint is quantised
	conversion weights.Packing // what its unquantised weights become
	cache      ops.DType       // of the KV cache

	// AsStored finds these.
	plain       map[string]bool    // modules that are stored unquantised, though the scheme does not say so
	cacheScales map[int]cacheScale // by cache
}

func chooseFormats(scheme weights.Scheme, p Precision) (formats, error) {
	f := formats{scheme: scheme, cache: ops.BF16}
	if p.Cache == "fp8" {
		f.cache = ops.U8
	} else if p.Cache != "" {
		return f, fmt.Errorf("the KV cache's type is %q, and shunt has fp8 besides BF16", p.Cache)
	}
	if methods, named := ownMethods[p.Quantization]; named {
		if !slices.Contains(methods, scheme.Method) {
			return f, fmt.Errorf("the weights are %s, and shunt does not convert to %s: name a checkpoint that is, or ask for no quantization",
				cmp.Or(scheme.Method, "not quantised"), p.Quantization)
		}
		return f, nil
	}
	conversion, err := weights.Conversion(p.Quantization)
	switch stored := scheme.Packing.Format; {
	case stored == ops.Unquantized:
		f.conversion = conversion
	case conversion.Format != ops.Unquantized && conversion.Format != stored:
		return f, fmt.Errorf("the weights are already %v (%s), and cannot become %v: ask for no quantization", stored, scheme.Method, conversion.Format)
	}
	return f, err
}

func (f formats) converts() bool { return f.conversion.Format != ops.Unquantized }

// head returns the head's packing. Where the other weights become integers it takes 8 bits, since every step reads all of it.
func (f formats) head() weights.Packing {
	packing := f.conversion
	if packing.Format != ops.QuantInt8 && packing.Format != ops.QuantInt4 {
		return weights.Packing{}
	}
	packing.Format = ops.QuantInt8
	return packing
}
