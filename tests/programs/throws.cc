// A worker thread that ends its process with an exception, from inlined C++.
#include <thread>
#include <vector>

namespace pool {
template <typename T> struct Slots {
	std::vector<T> slots;
	__attribute__((noinline)) T take(size_t index) { return slots.at(index); } /* at */
};
}

static inline __attribute__((always_inline)) int first(pool::Slots<int> &slots)
{
	return slots.take(0) + 1; /* inlined */
}

int main()
{
	pool::Slots<int> slots;
	int got = 0;
	auto fetch = [&]() __attribute__((noinline)) { return first(slots); }; /* closure */
	std::thread worker([&] { got = fetch(); }); /* lambda */
	worker.join(); /* join */
	return got;
}
