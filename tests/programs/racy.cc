// Threads race through a queue, with timeouts. It prints their order, and the time that it took.
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <future>
#include <iostream>
#include <thread>
#include <vector>

using namespace std::chrono_literals;

int main()
{
	std::mutex lock;
	std::condition_variable changed;
	std::atomic<bool> go = false;
	std::string order;
	std::vector<std::thread> threads;
	auto began = std::chrono::steady_clock::now();
	for (char letter = 'a'; letter < 'g'; letter++)
		threads.emplace_back([&, letter] {
			while (!go)
				std::this_thread::yield();
			for (int round = 0; round < 6; round++) {
				std::unique_lock held(lock);
				order += letter;
				changed.notify_one();
				changed.wait_for(held, 3us);
			}
		});
	go = true;
	for (auto &thread : threads)
		thread.join();
	std::async(std::launch::async, [] { std::this_thread::sleep_for(10min); }).wait_for(20min);
	std::cout << order << "\n" << (std::chrono::steady_clock::now() - began).count() << "\n";
}
