package main

import (
	"fmt"
	"os/exec"
)

func main() {
	ends := make(chan error)
	for i := 0; i < 8; i++ {
		go func() { ends <- exec.Command("true").Run() }()
	}
	children := 0
	for i := 0; i < 8; i++ {
		if <-ends == nil {
			children++
		}
	}
	fmt.Println("children:", children)

	// Go turns the SIGSEGV into a panic.
	defer func() { fmt.Println(recover()) }()
	var nowhere *int
	fmt.Println(*nowhere)
}
