package grammar

// Limits on what is accepted. Each is refused with an error that names it.
const (
	maxSchemaBytes  = 1 << 20
	maxSchemaDepth  = 128     // of the schema's own JSON
	maxSchemaWork   = 200_000 // subschemas as anyOf multiplies them, properties, values and parts of patterns
	maxSchemasWork  = 500_000 // the same, over the schemas of one request
	maxPatternBytes = 8 << 10
	maxChoices      = 10_000 // also of an enum
	maxChoiceBytes  = 1 << 20
	maxNodes        = 1 << 20   // of a compiled expression
	maxStepWork     = 500_000   // positions visited for one mask or token
	maxMeanWork     = 25_000    // the same, for each token of an output in the long run
	maxWorkDebt     = 2_000_000 // how far an output may run ahead of that
)

// Limits on what is kept, in bytes.
const (
	maxGrammarMemory = 64 << 20
	maxCacheMemory   = 256 << 20
)
