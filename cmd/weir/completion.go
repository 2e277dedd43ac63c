package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
)

// Each script passes the words up to the cursor to "weir complete", so an installed
// script always matches the binary. If there are no candidates, the shell completes
// file names.
var completionScripts = map[string]string{
	"bash": `_weir() {
	local IFS=$'\n'
	COMPREPLY=($("$1" complete -- "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null | cut -f1))
}
complete -o default -F _weir weir
`,
	"zsh": `#compdef weir
_weir() {
	local -a found=(${(f)"$($words[1] complete -- "${(@)words[2,CURRENT]}" 2>/dev/null)"})
	if (($#found)); then
		found=("${(@)found/$'\t'/:}")
		_describe weir found
	else
		compset -P '--*='
		_files
	fi
}
if [[ $funcstack[1] == _weir ]]; then _weir; else compdef _weir weir; fi
`,
	"fish": `function __weir_complete
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    $words[1] complete -- $words[2..] "$current" 2>/dev/null | string match -r '.+'
end
complete -c weir -n '__weir_complete >/dev/null' -f -a '(__weir_complete)'
`,
}

type completionCommand struct {
	Shell string `arg:"" enum:"bash,zsh,fish" help:"bash, zsh or fish."`
}

func (*completionCommand) Help() string {
	return `Add one of these to your shell's startup file:

	eval "$(weir completion bash)"
	eval "$(weir completion zsh)"    # after compinit
	weir completion fish | source`
}

func (c *completionCommand) Run() error {
	_, err := fmt.Print(completionScripts[c.Shell])
	return err
}

type completeCommand struct {
	Words []string `arg:"" help:"The arguments after weir. The last one is the prefix to complete."`
}

func (c *completeCommand) Run(cli *kong.Context) error {
	var lines strings.Builder
	lastIndex := len(c.Words) - 1
	for _, s := range listSuggestions(cli.Model.Node, c.Words[:lastIndex], c.Words[lastIndex]) {
		if strings.HasPrefix(s.word, c.Words[lastIndex]) {
			fmt.Fprintf(&lines, "%s\t%s\n", s.word, s.help)
		}
	}
	_, err := fmt.Print(lines.String())
	return err
}

type suggestion struct{ word, help string }

// listSuggestions returns the candidates for currentWord, given the previousWords after
// command. The caller filters them by prefix.
func listSuggestions(command *kong.Node, previousWords []string, currentWord string) (candidates []suggestion) {
	var (
		pendingFlag   *kong.Flag // flag whose value is the next word
		argumentCount int
	)
	for _, word := range previousWords {
		child := slices.IndexFunc(command.Children, func(n *kong.Node) bool { return n.Name == word })
		switch {
		case word == "=": // bash splits --flag=value into three words
		case pendingFlag != nil:
			pendingFlag = nil
		case strings.HasPrefix(word, "-"):
			pendingFlag = findValueFlag(command, word)
		case child >= 0:
			command = command.Children[child]
		default:
			argumentCount++
		}
	}
	switch {
	case pendingFlag != nil:
		return listEnumValues(pendingFlag.Value)
	case strings.HasPrefix(currentWord, "-"):
		for _, flag := range slices.Concat(command.AllFlags(true)...) {
			candidates = append(candidates, suggestion{"--" + flag.Name, flag.Help})
		}
	case argumentCount < len(command.Positional):
		return listEnumValues(command.Positional[argumentCount])
	default:
		for _, child := range command.Children {
			if !child.Hidden {
				candidates = append(candidates, suggestion{child.Name, child.Help})
			}
		}
	}
	return candidates
}

func findValueFlag(command *kong.Node, word string) *kong.Flag {
	for _, flag := range command.Flags {
		if !flag.IsBool() && (word == "--"+flag.Name || word == "-"+string(flag.Short)) {
			return flag
		}
	}
	return nil
}

func listEnumValues(value *kong.Value) (candidates []suggestion) {
	if value.Enum != "" {
		for _, word := range value.EnumSlice() {
			candidates = append(candidates, suggestion{word: word})
		}
	}
	return candidates
}
