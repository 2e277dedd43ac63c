package main

import (
	"errors"
	"os"
	"strings"

	"golang.org/x/term"

	"github.com/weir/weir/internal/demo"
)

type demoCommand struct {
	Redis *string `placeholder:"URL" help:"Use this Redis, with a separate key prefix, instead of an in-memory store."`
}

func (c *demoCommand) Run() error {
	var redisURL string
	if c.Redis != nil {
		if redisURL = strings.TrimSpace(*c.Redis); redisURL == "" {
			return errors.New("--redis is empty; set a value or omit it")
		}
	}
	return demo.Run(newSignalContext(), demo.Options{
		Listen:      "127.0.0.1:8080",
		AdminListen: "127.0.0.1:8089",
		Redis:       redisURL,
		Out:         os.Stdout,
		Redraw:      term.IsTerminal(int(os.Stdout.Fd())),
		Version:     getVersion(),
	})
}
