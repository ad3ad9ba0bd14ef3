package settings

import (
	"errors"
	"fmt"
	"reflect"
	"time"
)

// CheckUnit refuses a positive duration below a millisecond. No setting is useful
// there, and Go reads "Timeout: 30" as 30 nanoseconds. name begins the error.
func CheckUnit(name string, d time.Duration) error {
	if d > 0 && d < time.Millisecond {
		return fmt.Errorf("%s is %v: is a unit missing, as in 30*time.Second?", name, d)
	}
	return nil
}

// CheckUnits is [CheckUnit] for every duration among the exported fields of a
// struct, in nested structs and slices too. An error names the field after prefix,
// and its variable if it has one: "fxhttp: Options.ReadTimeout (HTTP_READ_TIMEOUT)".
func CheckUnits[T any](prefix string, settings T) error {
	return checkUnits(prefix, reflect.ValueOf(settings))
}

func checkUnits(name string, value reflect.Value) error {
	if d, ok := reflect.TypeAssert[time.Duration](value); ok {
		return CheckUnit(name, d)
	}
	var errs []error
	switch value.Kind() {
	case reflect.Slice:
		for i := range value.Len() {
			errs = append(errs, checkUnits(fmt.Sprintf("%s[%d]", name, i), value.Index(i)))
		}
	case reflect.Struct:
		for field, member := range value.Fields() {
			if field.IsExported() {
				errs = append(errs, checkUnits(name+"."+describe(field), member))
			}
		}
	}
	return errors.Join(errs...)
}

func describe(field reflect.StructField) string {
	if variable := variableOf(field); variable != "" {
		return field.Name + " (" + variable + ")"
	}
	return field.Name
}
