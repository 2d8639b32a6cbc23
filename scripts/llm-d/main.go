// Command llm-d says what llm-d's router believes that one replica has cached of a request. It joins that router's own parsers,
// token producer and prefix cache producer, as its endpoint picker does, and so needs neither Envoy nor Kubernetes.
//
// Each line of its input is a route, a space and a body. It answers each with the pages that are matched from the prompt's start:
// in any medium, on the GPU, in host memory and on disk.
package main

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"strings"

	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/datalayer"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/plugin"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/requestcontrol"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/interface/scheduling"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/plugins/datalayer/attribute/prefix"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/plugins/requestcontrol/dataproducer/preciseprefixcache"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/plugins/requestcontrol/dataproducer/tokenizer"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/plugins/requesthandling/parsers/anthropic"
	"github.com/llm-d/llm-d-router/pkg/epp/framework/plugins/requesthandling/parsers/openai"
)

var (
	replica = flag.String("replica", "", "the HOST:PORT of its API")
	model   = flag.String("model", "", "the name of its model")
	key     = flag.String("key", "", "an API key")
	events  = flag.String("events", "{}", "the router's kvEventsConfig")
)

type router struct {
	tokens, cache requestcontrol.DataProducer
	replica       *datalayer.EndpointMetadata
}

func main() {
	flag.Parse()
	ctx := context.Background()
	r, err := newRouter(ctx)
	if err != nil {
		log.Fatal(err)
	}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		route, body, _ := strings.Cut(lines.Text(), " ")
		match, err := r.match(ctx, route, body)
		if err != nil {
			log.Fatal(err)
		}
		in := match.CachedBlocksByTier()
		fmt.Println(match.CachedBlockCount(), in["gpu"], in["cpu"], in["storage"])
	}
}

func newRouter(ctx context.Context) (*router, error) {
	host, port, err := net.SplitHostPort(*replica)
	if err != nil {
		return nil, err
	}
	handle := plugin.NewEppHandle(ctx, nil)
	tokens, err := tokenizer.PluginFactory("tokens", plugin.StrictDecoder(fmt.Appendf(nil, `{"modelName":%q,"vllm":{"url":"http://%s"}}`, *model, *replica)), handle)
	if err != nil {
		return nil, err
	}
	cache, err := preciseprefixcache.PluginFactory("cache", plugin.StrictDecoder(fmt.Appendf(nil, `{"kvEventsConfig":%s}`, *events)), handle)
	if err != nil {
		return nil, err
	}
	producer := cache.(*preciseprefixcache.Producer)
	r := &router{tokens.(*tokenizer.Plugin), producer, &datalayer.EndpointMetadata{ID: datalayer.ID{Name: "replica"}, Address: host, Port: port}}
	return r, producer.Extract(ctx, datalayer.EndpointEvent{Type: datalayer.EventAddOrUpdate, Endpoint: datalayer.NewEndpoint(r.replica, nil)})
}

func (r *router) match(ctx context.Context, route, body string) (*prefix.PrefixCacheMatchInfo, error) {
	parse := openai.NewOpenAIParser().ParseRequest
	if route == "/v1/messages" {
		parse = anthropic.NewAnthropicParser().ParseRequest
	}
	headers := map[string]string{":path": route, "authorization": "Bearer " + *key}
	parsed, err := parse(ctx, []byte(body), headers)
	if err != nil {
		return nil, err
	}
	request := &scheduling.InferenceRequest{RequestID: "request", TargetModel: *model, Body: parsed.Body, Headers: headers}
	candidates := []scheduling.Endpoint{scheduling.NewEndpoint(r.replica, datalayer.NewMetrics(), nil)}
	for _, producer := range []requestcontrol.DataProducer{r.tokens, r.cache} {
		if err := producer.Produce(ctx, request, candidates); err != nil {
			return nil, err
		}
	}
	match, ok := candidates[0].Get(prefix.PrefixCacheMatchInfoDataKey.WithNonEmptyProducerName("cache"))
	if !ok {
		return nil, errors.New("the prompt fills no page")
	}
	return match.(*prefix.PrefixCacheMatchInfo), nil
}
