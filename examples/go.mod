module ortyard/examples

go 1.27.0

require github.com/nats-io/nats.go v1.56.0

require (
	github.com/klauspost/compress v1.21.1 // indirect
	github.com/nats-io/nkeys v1.0.0 // indirect
	github.com/nats-io/nuid v1.0.1 // indirect
	golang.org/x/crypto v0.62.0 // indirect
	golang.org/x/sys v0.51.0 // indirect
)
