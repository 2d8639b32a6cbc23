// Package e2e tests shunt as a process, from outside. Its tests of the default model download it, and run only with
// SHUNT_E2E=1.
package e2e
