// Checked access to JSON: a missing or mistyped field is an `Error`, not a null pointer.
#pragma once

#include "Support/Error.h"

namespace fly {

inline json::Value parseJson(StringRef text) { return orFail(json::parse(text), "malformed JSON"); }

inline std::string printJson(const json::Value &value) { return llvm::formatv("{0}", value); }

inline const json::Value *optionalField(const json::Value &object, StringRef name) {
  const json::Object *fields = object.getAsObject();
  return fields ? fields->get(name) : nullptr;
}

inline const json::Value &field(const json::Value &object, StringRef name) {
  if (const json::Value *value = optionalField(object, name))
    return *value;
  fail("field '{0}' is missing", name);
}

inline int64_t asInteger(const json::Value &value) {
  if (std::optional<int64_t> integer = value.getAsInteger())
    return *integer;
  fail("expected an integer, got {0}", value);
}

inline StringRef asString(const json::Value &value) {
  if (std::optional<StringRef> string = value.getAsString())
    return *string;
  fail("expected a string, got {0}", value);
}

inline const json::Array &asArray(const json::Value &value) {
  if (const json::Array *array = value.getAsArray())
    return *array;
  fail("expected an array, got {0}", value);
}

inline SmallVector<int64_t> asIntegers(const json::Value &value) {
  return llvm::map_to_vector(asArray(value), asInteger);
}

} // namespace fly
