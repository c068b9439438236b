// Threads race into a channel. It prints their order, a hash map's order, and the time.
use std::{collections::HashSet, sync::mpsc, thread, time::{Duration, Instant}};

fn main() {
    let (began, (sender, receiver)) = (Instant::now(), mpsc::sync_channel(1));
    for letter in 'a'..'g' {
        let sender = sender.clone();
        thread::spawn(move || (0..6).for_each(|_| sender.send(letter).unwrap()));
    }
    let mut order = String::new();
    while let Ok(letter) = receiver.recv_timeout(Duration::from_secs(600)) {
        order.push(letter);
    }
    println!("{order}\n{:?} {:?}", order.chars().collect::<HashSet<_>>(), began.elapsed());
}
