# Original characters: [name, public facts, personality, secret].
characters:
  - [Mara, A baker., Warm but stubborn., She is deep in debt.]
  - [Joss, A bus driver., Blunt and practical., He cannot swim.]
  - [Ines, A nurse., Patient and careful., She plans to move abroad.]
  - [Theo, A student., Cheerful and forgetful., He failed his last exam.]
# Original scenarios: [shared description, relationship, the first speaker's goal, the second's].
scenarios:
  - [Two people meet over a used bicycle., stranger, Buy it for less than 80 dollars., Sell it for at least 100 dollars.]
  - [Two neighbours talk at the fence., acquaintance, Get the loud music to stop at night., Keep your evening band practice.]
  - [Two friends plan a weekend., friend, Get your friend to come camping., Suggest a museum visit instead.]
  - [Two colleagues look at the shift plan., known_by_name, Swap your Saturday shift., Get a favour in return for any swap.]
  - [Two relatives share a dinner., family, Borrow the car for a week., Find out why before you lend anything.]
  - [Two flatmates stand in a dirty kitchen., friend, Agree on a cleaning plan., Avoid washing the dishes.]
  - [Two people reach the last taxi., stranger, Take the taxi to catch your flight., Offer to share the ride and the fare.]
  - [Two friends meet after a quarrel., friend, Apologise and be forgiven., Hear a real apology first.]
  - [Two volunteers set up a street fair., acquaintance, Get a donation for the animal shelter., Offer time but no money.]
  - [A couple discuss getting a pet., partner, Persuade your partner to adopt a dog., Argue for a cat.]
