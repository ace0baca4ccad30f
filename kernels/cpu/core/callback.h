// Keeps the code around the inner loops from being compiled again for each of them, which is what
// makes a build slow.
#pragma once

// For a function in a header whose work dwarfs the cost of calling it.
#define GPUSVM_OUTLINE inline __attribute__((noinline))

namespace gpusvm {

// A reference to a lambda, for use as a parameter. It does not own the lambda.
template <typename Signature>
class Callback;

template <typename Result, typename... Arguments>
class Callback<Result(Arguments...)> {
 public:
  template <typename Body>
  Callback(const Body& body)
      : body_(&body), call_([](const void* body, Arguments... arguments) -> Result {
          return (*static_cast<const Body*>(body))(arguments...);
        }) {}

  Result operator()(Arguments... arguments) const { return call_(body_, arguments...); }

 private:
  const void* body_;
  Result (*call_)(const void*, Arguments...);
};

}  // namespace gpusvm
