// A run, a submitted job and a stream, on the stock NATS client: `go run embed.go`.
package main

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/nats-io/nats.go"
)

const (
	model   = "all-minilm-l6-v2"
	timeout = time.Minute
)

type item struct{ Vector []float32 }

// body has the fields of a receipt, a chunk and a result.
type body struct {
	ID     string
	Offset int
	Items  []item
	Output struct{ Items []item }
	Error  *struct{ Code, Message string }
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func job(verb string, texts ...string) *nats.Msg {
	message := nats.NewMsg("ortyard." + verb + "." + model)
	message.Data = must(json.Marshal(map[string][]string{"texts": texts}))
	return message
}

func decode(reply *nats.Msg) (decoded body) {
	if err := json.Unmarshal(reply.Data, &decoded); err != nil {
		log.Fatal(err)
	}
	if decoded.Error != nil {
		log.Fatalf("%s: %s", decoded.Error.Code, decoded.Error.Message)
	}
	return decoded
}

func show(label string, result body) {
	vector := result.Output.Items[0].Vector
	fmt.Printf("%s: %d dimensions, first %.4f\n", label, len(vector), vector[0])
}

func main() {
	client := must(nats.Connect(cmp.Or(os.Getenv("NATS_URL"), nats.DefaultURL), nats.Token(os.Getenv("NATS_TOKEN"))))
	defer client.Close()

	show("run", decode(must(client.RequestMsg(job("run", "hello"), timeout))))

	// With an id of your own, it is safe to submit again after a timeout.
	submitted := job("submit", "goodbye")
	submitted.Header.Set("Ortyard-Id", rand.Text())
	receipt := decode(must(client.RequestMsg(submitted, timeout)))
	show("submit", decode(must(client.Request("ortyard.job.wait."+receipt.ID, nil, timeout))))

	// Chunks are numbered replies. The reply without a number is the result.
	texts := make([]string, 80)
	for number := range texts {
		texts[number] = fmt.Sprint("text ", number)
	}
	replies := must(client.SubscribeSync(client.NewInbox()))
	streamed := job("run", texts...)
	streamed.Reply = replies.Subject
	streamed.Header.Set("Ortyard-Stream", "true")
	if err := client.PublishMsg(streamed); err != nil {
		log.Fatal(err)
	}
	reply := must(replies.NextMsg(timeout))
	for ; reply.Header.Get("Ortyard-Seq") != ""; reply = must(replies.NextMsg(timeout)) {
		chunk := decode(reply)
		fmt.Printf("chunk: %d vectors from %d\n", len(chunk.Items), chunk.Offset)
	}
	fmt.Printf("stream: %d vectors\n", len(decode(reply).Output.Items))
}
